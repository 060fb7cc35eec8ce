"""Conversion of an FP32 graph to a lower precision."""
