"""A cascade's networks lowered to layers, and rendered in ONNX and C."""
