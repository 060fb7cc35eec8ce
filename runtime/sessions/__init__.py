"""Creating and profiling ONNX Runtime sessions."""
