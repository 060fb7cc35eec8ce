"""Loading a tokenizer, and connecting it to the inputs of any source."""
