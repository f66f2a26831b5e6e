"""Writing evolved networks as ONNX operators and as C source."""
