"""Time and energy."""
