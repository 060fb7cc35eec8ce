"""Conversion to FP16 and BF16, and the transforms that keep a graph within their range and precision."""
