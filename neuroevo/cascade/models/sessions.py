"""Moved to `neuroevo.runtimes`. This file goes once nothing imports it."""

from neuroevo.runtimes.onnx.sessions import imported  # noqa: F401
