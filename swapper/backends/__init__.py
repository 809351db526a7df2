"""Child processes, and all that is known of llama-server's flags, routes and files."""
