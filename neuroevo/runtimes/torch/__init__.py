"""Compressed models that PyTorch runs: on a GPU, and on a CPU if they cannot be traced to ONNX."""
