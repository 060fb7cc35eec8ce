"""Readers that create samples from the user's files and objects."""
