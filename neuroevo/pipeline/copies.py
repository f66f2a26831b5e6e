"""Moved to `compression.py`. This file goes once nothing imports it."""

from neuroevo.pipeline.compression import FLOAT  # noqa: F401
