"""A cascade as ONNX."""
