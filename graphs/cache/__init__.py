"""Convert the graph of a language model's forward pass into graphs that generate with a KV cache."""
