"""Preprocess texts, images and audio clips into a graph's inputs, and postprocess its outputs."""
