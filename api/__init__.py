"""The public API, with one module per function."""
