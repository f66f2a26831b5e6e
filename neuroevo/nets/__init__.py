"""Sparse networks: the `Graph` that every designer produces, and the PyTorch modules that run it."""
