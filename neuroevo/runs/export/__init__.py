"""Exporting a saved run: a whole cascade as one ONNX model, or a policy as a single network."""
