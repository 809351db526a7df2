"""Reading a llama-server's command, also through its wrappers, and planning its start."""
