"""The steps of a run, and its settings. `flow.py` shows the order of the steps."""
