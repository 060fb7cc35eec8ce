"""Recognize activations, gates and norms by the function they compute, for any decomposition."""
