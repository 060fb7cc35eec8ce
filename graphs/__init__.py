"""The activation catalog and the ONNX-to-ONNX passes. Statistics measured in torch are passed in as data."""
