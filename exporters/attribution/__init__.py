"""Attribute a bundle's error to its modules."""
