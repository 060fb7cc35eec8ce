"""Checks on what an application decodes from a model's outputs: detections or words."""
