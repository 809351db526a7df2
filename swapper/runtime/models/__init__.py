"""Each model, with its history, its size and its process."""
