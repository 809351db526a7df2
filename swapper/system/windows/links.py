"""What stands in for symbolic links, which only an administrator or a developer may make."""

import _winapi
import contextlib
import shutil
import sys
from pathlib import Path

from swapper.system.windows.open_files import patiently

assert sys.platform == "win32"


def to_folder(link: Path, folder: Path) -> None:
    """A junction, which takes no privilege, but does take a folder that exists on a local disk."""
    _winapi.CreateJunction(str(folder), str(link))


def to_file(link: Path, file: Path, *, may_move: bool) -> None:
    """The file itself goes there, as with huggingface_hub. One that must stay is copied."""
    if may_move:
        patiently(lambda: file.rename(link))
        return
    part = link.with_name(f".{link.name}.part")
    try:
        shutil.copyfile(file, part)
        patiently(lambda: part.rename(link))
    finally:
        part.unlink(missing_ok=True)


def point_at(pointer: Path, sibling: str, scratch: Path) -> None:
    """Make `followed` give the folder of this name beside the pointer, in one step.

    The pointer is a file that holds the name, as a junction can't be replaced in one step.
    """
    note = scratch / pointer.name
    note.write_text(sibling, encoding="utf-8")
    patiently(lambda: note.replace(pointer))


def followed(pointer: Path) -> Path:
    with contextlib.suppress(OSError, ValueError):
        return pointer.with_name(pointer.read_text(encoding="utf-8").strip())
    return pointer
