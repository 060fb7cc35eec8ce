"""Checking input values against the limits in a manifest."""
