"""Model sources, with one module per kind of SOURCE argument."""
