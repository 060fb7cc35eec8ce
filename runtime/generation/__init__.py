"""Generating text from a bundle with a key-value cache."""
