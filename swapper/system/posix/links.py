"""Symbolic links."""

import os
from pathlib import Path


def to_folder(link: Path, folder: Path) -> None:
    link.symlink_to(folder)


def to_file(link: Path, file: Path, *, may_move: bool) -> None:
    link.symlink_to(os.path.relpath(file, link.parent))


def point_at(pointer: Path, sibling: str, scratch: Path) -> None:
    """Make `followed` give the folder of this name beside the pointer, in one step."""
    link = scratch / pointer.name
    link.symlink_to(sibling)
    link.replace(pointer)


def followed(pointer: Path) -> Path:
    return pointer
