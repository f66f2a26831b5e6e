"""The run folder: saving, loading, continuing and exporting."""
