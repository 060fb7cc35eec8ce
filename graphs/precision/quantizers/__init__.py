"""Quantization of a single activation tensor, or of a single layer's weights."""
