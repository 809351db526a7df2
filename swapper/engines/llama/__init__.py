"""llama-server: its flags, routes, output and files."""
