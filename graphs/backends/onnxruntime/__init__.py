"""Graphs for ONNX Runtime's CPU and CUDA providers."""
