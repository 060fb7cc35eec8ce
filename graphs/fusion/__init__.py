"""Exact rewrites into the patterns that TensorRT fuses into the fewest kernels."""
