"""Moved to `neuroevo.runtimes.model`. This file goes once nothing imports it."""

from neuroevo.runtimes.model import Model, Saved, run_batched, under  # noqa: F401
