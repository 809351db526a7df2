"""Whether a path is there. It blocks, and raises OSError if that can't be told.

`Path.exists` and its kin raise for a folder that can't be entered until Python 3.13, and later say
that nothing is there. A config or a snapshot that is only out of reach must never count as gone.
"""

import errno
import stat
from pathlib import Path

_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_LEADS_NOWHERE_ON_WINDOWS = (21, 123, 1921)  # an empty drive, a name that can't be, a loop of links


def exists(path: Path) -> bool:
    return _mode(path) is not None


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path) or 0)


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path) or 0)


def _mode(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except ValueError:  # no file can have that name
        return None
    except OSError as error:
        if error.errno in _LEADS_NOWHERE:
            return None
        if getattr(error, "winerror", None) in _LEADS_NOWHERE_ON_WINDOWS:
            return None
        raise
