"""Set-up programs for development and the demo. They are not part of the installed package."""
