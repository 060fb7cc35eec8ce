"""Capture-time replacements for operators that specialize a size or have no TensorRT kernel."""
