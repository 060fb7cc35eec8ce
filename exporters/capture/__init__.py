"""From a PyTorch module to an FP32 ONNX graph."""
