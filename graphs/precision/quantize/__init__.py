"""INT8: symmetric Q/DQ in the form that TensorRT fuses."""
