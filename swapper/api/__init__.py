"""The Starlette app: the inference relay, admin routes and access control."""
