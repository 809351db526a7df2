"""A folder of GGUF files in, a config out."""
