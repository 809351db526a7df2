"""Commands as text, in this system's way. Pure.

`split` and `join` are for a config's `cmd`, which no shell reads. `quote`, `typed` and
`set_variable` are for what swapper asks its user to type: into `sh`, or on Windows into PowerShell.
`split_script` reads the words of a script for `sh`, which Windows can have too.
"""

import sys

from swapper.system.posix.shell import split as split_script

if sys.platform == "win32":
    from swapper.system.windows.shell import join, program_name, quote, set_variable, split, typed
else:
    from swapper.system.posix.shell import join, program_name, quote, set_variable, split, typed

__all__ = ["join", "program_name", "quote", "set_variable", "split", "split_script", "typed"]
