"""What the layers above may know of the runtime. None of it changes any state."""
