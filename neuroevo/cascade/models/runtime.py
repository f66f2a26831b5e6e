"""Moved to `neuroevo.runtimes`. This file goes once nothing imports it."""

from neuroevo.runtimes.chains import link  # noqa: F401
from neuroevo.runtimes.onnx.model import OnnxModel  # noqa: F401
