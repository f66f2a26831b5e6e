"""Transformer encoders in int8: their ONNX form, and the fused kernel that runs the same graph faster."""
