"""A cascade as ONNX, and its evolved stages as C."""
