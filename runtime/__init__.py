"""Bundles, engine builds, runners and verdicts. Nothing in this package imports torch."""
