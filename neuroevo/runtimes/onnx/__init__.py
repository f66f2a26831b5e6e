"""The onnxruntime runtime: tracing a module to ONNX, editing the graph, and running it on a CPU."""
