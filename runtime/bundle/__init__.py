"""Bundle files, and atomic writes of them."""
