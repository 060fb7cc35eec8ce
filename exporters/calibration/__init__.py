"""Run a graph in PyTorch, to measure its ranges and estimate the loss of each quantization."""
