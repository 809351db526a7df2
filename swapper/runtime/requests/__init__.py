"""The open requests, and their use of a model and a slot."""
