"""Finding the program that a command names, and the form in which this system can start it."""

import sys

if sys.platform == "win32":
    from swapper.system.windows import programs as _own
else:
    from swapper.system.posix import programs as _own

find = _own.find
find_as_shell = _own.find_as_shell
is_script = _own.is_script
why_not_found = _own.why_not_found
startable = _own.startable
as_argument = _own.as_argument
HOW_TO_ALLOW = _own.HOW_TO_ALLOW
PACKAGE_MANAGER = _own.PACKAGE_MANAGER
SETTINGS_VARIABLE = _own.SETTINGS_VARIABLE
settings_folders = _own.settings_folders
