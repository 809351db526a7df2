"""Unpacking archives so that nothing lands or points outside a folder. It blocks.

tarfile's own filters came with Python 3.11.4, and Debian 12 has 3.11.2.
"""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from swapper.errors import quote


def unpack_together(archives: Iterable[Path], folder: Path) -> None:
    """Put what each archive has in its top folder into a new one. Raises OSError and TarError."""
    folder.mkdir()
    links: dict[Path, str] = {}
    for archive in archives:
        try:
            links |= _write_files(archive, folder)
        except (EOFError, KeyError, RecursionError, zlib.error) as error:
            raise tarfile.TarError(f"the archive is damaged ({error})") from None
    # Links come last and their folders first, so that nothing is ever made through a link.
    for path in links:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
    for path, target in links.items():
        (folder / path).unlink(missing_ok=True)
        (folder / path).symlink_to(target)


def unzip(archive: Path, folder: Path) -> None:
    """Put all of it into a new folder. zipfile makes no link, and drops drives and `..`.

    Raises OSError and BadZipFile.
    """
    folder.mkdir()
    try:
        with zipfile.ZipFile(archive) as members:
            members.extractall(folder)
    except (EOFError, RuntimeError, ValueError, zlib.error) as error:
        raise zipfile.BadZipFile(f"the archive is damaged ({error})") from None


def _write_files(archive: Path, folder: Path) -> dict[Path, str]:
    """Returns the symbolic links, which it leaves out, with their targets."""
    links = {}
    with tarfile.open(archive) as members:
        for member in members:
            path = _within_top_folder(member.name)
            if member.isdir() or not path.parts:
                continue
            if member.issym():
                _check_link(path, member.linkname)
                links[path] = member.linkname
                continue
            content = members.extractfile(member) if member.isfile() or member.islnk() else None
            if content is None:
                raise tarfile.TarError(f"{quote(member.name)} is no ordinary file")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with content, (folder / path).open("wb") as file:
                shutil.copyfileobj(content, file)
            (folder / path).chmod(member.mode & 0o755 | 0o600)
    return links


def _within_top_folder(name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise tarfile.TarError(f"{quote(name)} would lie outside its folder")
    return Path(*path.parts[1:])


def _check_link(path: Path, target: str) -> None:
    """It may go up only at its start, as `..` after another link could lead anywhere."""
    parts = PurePosixPath(target).parts
    steps_up = parts.count("..")
    is_inside = steps_up < len(path.parts) and ".." not in parts[steps_up:]
    if target.startswith("/") or not is_inside:
        raise tarfile.TarError(f"the link {quote(str(path))} would lead outside its folder")
