"""What Windows does its own way."""
