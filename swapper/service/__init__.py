"""What an operator sees and changes: metrics, model names and reloading."""
