"""Designers, tuners and objectives, and the one loop that joins them."""
