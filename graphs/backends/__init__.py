"""The graph patterns that each backend fuses, and its latency model."""
