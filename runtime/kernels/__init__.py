"""The Triton kernels of plugin nodes, and their registration with TensorRT."""
