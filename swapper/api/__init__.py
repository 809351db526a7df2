"""The HTTP layer: the Starlette app, and serving it."""
