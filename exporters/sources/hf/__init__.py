"""Transformers models from the Hub or a local directory."""
