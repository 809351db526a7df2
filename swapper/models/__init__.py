"""Finding model files: a folder of GGUF files in, a config out."""
