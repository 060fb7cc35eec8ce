"""Sample data: files and iterables, read one sample at a time."""
