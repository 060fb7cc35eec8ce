"""Ultralytics YOLO detectors. Ultralytics is imported only once such a model is passed."""
