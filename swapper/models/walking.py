"""Looking into folders that this user may not be allowed to read. It blocks.

Such a folder counts as empty here, and gets a note. `Path.glob` would raise for it in some versions
of Python, and say nothing in others.
"""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from swapper.models.passed_over import why_passed_over

_ABSENT = (FileNotFoundError, NotADirectoryError)


def is_gone(path: Path) -> bool:
    """Whether it is known not to exist, which is not so of a path that can't be looked at."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, _ABSENT)
    return False


def exists(path: Path) -> bool:
    """Whether the path is known to exist."""
    return _mode(path) != 0


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def home() -> Path:
    """For a user who has none, it is a folder that does not exist."""
    try:
        return Path.home()
    except RuntimeError:
        return Path("/nonexistent")


def real(path: Path) -> Path:
    """With its links followed. `Path.resolve` raises for links that form a loop."""
    return Path(os.path.realpath(path))


def children(folder: Path, notes: list[str]) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        _note(error, notes)
        return []


def at_depth(folder: Path, depth: int, notes: list[str]) -> list[Path]:
    """The files and folders that lie so many levels down, but for hidden ones."""
    paths = [folder]
    for _ in range(depth):
        below = (child for path in paths for child in children(path, notes))
        paths = [path for path in below if not path.name.startswith(".")]
    return paths


def walk(folder: Path, notes: list[str]) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in order, through links but only once, and not into hidden folders."""
    visited = set()
    found = os.walk(folder, onerror=lambda error: _note(error, notes), followlinks=True)
    for parent, folders, names in found:
        here = Path(parent)
        if real(here) in visited:
            folders.clear()
            continue
        visited.add(real(here))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield here, folders, sorted(names)


def gguf_files(folder: Path, notes: list[str]) -> dict[str, Path]:
    """Those at any depth, by their names within the folder."""
    files = {}
    for here, _, names in walk(folder, notes):
        for path in (here / name for name in names if not name.startswith(".")):
            if path.suffix == ".gguf":
                files[path.relative_to(folder).as_posix()] = path
            elif reason := why_passed_over(path.name):
                notes.append(f"Skipped {path}: {reason}.")
    return files


def _note(error: OSError, notes: list[str]) -> None:
    if not isinstance(error, _ABSENT):
        notes.append(f"Skipped {error.filename}: it can't be read ({error.strerror}).")
