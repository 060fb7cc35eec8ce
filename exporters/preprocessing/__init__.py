"""Serialize a model's preprocessing as data that a bundle stores."""
