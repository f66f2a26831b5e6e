"""Sparse networks: the graph that every designer yields, and the modules that run it."""
