"""Measure the range of input values for which a bundle's results are valid."""
