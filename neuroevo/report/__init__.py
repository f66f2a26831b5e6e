"""What a run tells its user: the figures, one verdict, the summary and the page."""
