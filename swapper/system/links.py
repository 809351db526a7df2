"""Making one path stand for another, also where symbolic links take a privilege. It blocks."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.links import followed, point_at, to_file, to_folder
else:
    from swapper.system.posix.links import followed, point_at, to_file, to_folder

__all__ = ["followed", "point_at", "to_file", "to_folder"]
