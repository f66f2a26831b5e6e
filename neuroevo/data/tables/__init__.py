"""Tables as users save them: reading, encoding and lagging."""
