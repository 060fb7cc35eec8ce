"""PyTorch to ONNX export: reference modules, model sources, sample data, graph capture and calibration."""
