"""Running traced ONNX graphs in OpenVINO."""
