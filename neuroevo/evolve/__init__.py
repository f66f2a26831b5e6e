"""Evolving networks: designers propose graphs, tuners fit their weights, and objectives score them.

Start with `core.py`, which joins these parts.
"""
