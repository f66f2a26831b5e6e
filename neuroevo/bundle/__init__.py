"""Serving a bundle: a folder with a whole cascade, which `runs.export.bundle` writes.

Nothing that this package imports may import torch.
"""
