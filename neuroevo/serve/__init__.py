"""A saved model on a user's files."""
