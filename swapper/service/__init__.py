"""What an operator sees and changes: status, metrics, model names and reloading."""
