"""What a run tells its user: the figures of report.json, the summary in the terminal, and report.html."""
