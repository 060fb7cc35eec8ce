"""The pipeline from a model to a published bundle, with its options and results."""
