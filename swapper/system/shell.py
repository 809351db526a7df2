"""Commands as text, in this system's way. Pure.

`split` and `join` are for a config's `cmd`, which no shell reads. `split_script` reads the words
of a script for `sh`, which Windows can have too.
"""

import sys

from swapper.system.posix.shell import split as split_script

if sys.platform == "win32":
    from swapper.system.windows import shell as _own
else:
    from swapper.system.posix import shell as _own

__all__ = ["split_script"]

split = _own.split
join = _own.join
program_name = _own.program_name
variable_name = _own.variable_name
wrapped_commands = _own.wrapped_commands
slips = _own.slips
PATH_START = _own.PATH_START
EXPANDED = _own.EXPANDED

# What swapper asks its user to type: into `sh`, or on Windows into PowerShell.
NAME = _own.NAME
CONTINUED = _own.CONTINUED
SCRIPT_ARGUMENTS = _own.SCRIPT_ARGUMENTS
quote = _own.quote
typed = _own.typed
value_of = _own.value_of
set_variable = _own.set_variable
write_file = _own.write_file
remove_folders = _own.remove_folders
