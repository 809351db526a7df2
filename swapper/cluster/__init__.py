"""Other machines: membership through NATS, choosing a node, and fetching snapshots."""
