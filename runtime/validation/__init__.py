"""Validate a bundle by comparing its outputs with PyTorch's."""
