class CommandError(Exception):
    """Ends a command with a message that names the cause and the fix."""
