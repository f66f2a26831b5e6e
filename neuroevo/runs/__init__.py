"""The run folder and the report."""
