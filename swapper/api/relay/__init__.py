"""Moving one request to a server, and its reply back."""
