"""Analysis of a staged bundle: operator support, evaluation, error tracing and latency."""
