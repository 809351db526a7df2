"""What Linux and macOS do their own way."""
