"""Devices, and what a model needs on each."""
