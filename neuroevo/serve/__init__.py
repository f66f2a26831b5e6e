"""Running a saved model on a user's files."""
