"""Measurements against the real llama-server. `make bench` runs them."""
