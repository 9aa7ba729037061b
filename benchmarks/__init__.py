"""Measurements, most beside a peer. `python -m benchmarks [NAME]...` runs them."""
