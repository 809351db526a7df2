"""Estimating the memory that a llama-server will need."""
