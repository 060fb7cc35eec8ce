"""Weight-only quantization: block-wise INT4, and experts in any format. Activations stay in FP16."""
