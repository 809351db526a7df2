"""What systems do differently with files: names, privacy, open files and times. It blocks.

Where an open file can't be deleted or replaced, `is_in_use` tells that error from others, and
`patiently` waits a few seconds for the file to be closed.
"""

import sys

if sys.platform == "win32":
    from swapper.system.windows import file_system as _own
    from swapper.system.windows import open_files as _open_files
else:
    from swapper.system.posix import file_system as _own
    from swapper.system.posix import open_files as _open_files

PROGRAM_SUFFIX = _own.PROGRAM_SUFFIX
is_valid_name = _own.is_valid_name
create_private = _own.create_private
make_private_folder = _own.make_private_folder
OPEN_FILES_STAY = _open_files.OPEN_FILES_STAY
is_in_use = _open_files.is_in_use
patiently = _open_files.patiently
delete_together = _own.delete_together
sync = _own.sync
stamp = _own.stamp
is_on_read_only_disk = _own.is_on_read_only_disk
how_to_get_into = _own.how_to_get_into
