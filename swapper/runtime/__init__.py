"""The owner of state: runs the scheduler's actions, grants leases and publishes events."""
