"""The figures of past requests, which outlast a restart."""
