"""PEFT adapters: loading one from its directory, and merging its layers for the capture."""
