"""From a task to a tested model. `flow.py` shows the whole of it, and each other module is one step."""
