"""Tasks, their splits, and the preparation of their rows."""
