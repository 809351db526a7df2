"""Where saved slots are kept."""
