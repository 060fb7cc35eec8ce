"""Building TensorRT engines, and inspecting the builder's output."""
