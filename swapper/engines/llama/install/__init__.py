"""Installing a build of llama.cpp, and checking the one that is installed."""
