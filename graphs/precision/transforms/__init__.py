"""Equivalent graph transforms that reduce the accuracy loss or the latency of quantization."""
