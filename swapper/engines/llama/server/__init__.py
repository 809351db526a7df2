"""Talking to a running llama-server, and finding out what it is and can do."""
