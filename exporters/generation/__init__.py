"""Capture a generative Transformers model, and build the samples that validate its KV cache."""
