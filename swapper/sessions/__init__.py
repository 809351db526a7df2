"""Prompt fingerprints, pure slot placement and the snapshot store."""
