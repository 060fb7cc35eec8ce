"""Execute a bundle: its engine on a GPU, or its graph in ONNX Runtime or in simulation."""
