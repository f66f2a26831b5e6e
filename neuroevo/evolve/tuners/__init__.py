"""Tuners: they change a graph's numbers, never its structure."""
