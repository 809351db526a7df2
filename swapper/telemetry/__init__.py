"""The stream of events, and the log and recent history that are made of it."""
