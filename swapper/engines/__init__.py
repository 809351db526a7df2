"""The kinds of server that a model can run on."""
