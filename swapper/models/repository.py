"""Changing a repository's folder in Hugging Face's cache, which other programs share.

Everything here blocks, and raises OSError.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from swapper.engines.llama.command.hub import UNFINISHED
from swapper.models import ownership, pulled
from swapper.models.ownership import Contents
from swapper.models.pulled import Pulled
from swapper.system import links, locks, presence
from swapper.system.file_system import delete_together, patiently
from swapper.system.hashing import digest, sha256_of


class Repository:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def contents(self) -> Contents:
        """All or nothing, as a folder that can't be read may hold another program's claim."""
        times = {}
        blobs = {}
        refs = {}
        for parent, _, names in os.walk(self.folder, onerror=_raise_unless_gone, followlinks=True):
            for path in (Path(parent, name) for name in names):
                name = path.relative_to(self.folder).as_posix()
                with contextlib.suppress(FileNotFoundError):  # another program's passing file
                    times[name] = path.lstat().st_mtime_ns
                    if name.startswith("refs/"):
                        commit = path.read_text(encoding="utf-8", errors="replace")
                        refs[name.removeprefix("refs/")] = commit.strip()
                    elif ownership.is_link(name) and path.is_symlink():
                        blobs[name] = f"blobs/{path.readlink().name}"
        return Contents(times, blobs, refs)

    def records(self, contents: Contents) -> list[Pulled]:
        """Those of the models that were pulled into it, with only what is still swapper's."""
        records = [record for record in pulled.read_all() if Path(record.folder) == self.folder]
        for record in records:
            record.made = ownership.made_by(record, record.path.stat().st_mtime_ns, contents)
        return records

    @contextlib.contextmanager
    def locked(self, name: str, *, wait: bool = False) -> Iterator[None]:
        """With a blob's name, it is the lock that huggingface_hub and llama.cpp take.

        Raises BlockingIOError if it is taken and `wait` is false.
        """
        path = self.folder.parent / ".locks" / self.folder.name / f"{name}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        with locks.lock_file(path, wait=wait):
            yield

    def working_on(self, record: Pulled) -> contextlib.AbstractContextManager[None]:
        """Only one pull or removal of a model runs at a time. Raises BlockingIOError."""
        return self.locked(f"swapper-{digest(record.name.lower())}")

    def changing_links(self) -> contextlib.AbstractContextManager[None]:
        """Its models share projectors, so none is deleted while another is being linked."""
        return self.locked("swapper", wait=True)

    def link(self, path: str, blob: Path, *, may_move: bool) -> int | None:
        """Returns the new link's time, or None if the file was there."""
        link = self.folder / path
        if presence.exists(link):
            return None
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        links.to_file(link, blob, may_move=may_move)
        return link.lstat().st_mtime_ns

    def copy_of(self, size: int, sha256: str, on_reading: Callable[[Path], None]) -> Path | None:
        """A revision's file that has this content and no blob, as in a cache without links."""
        contents = self.contents()
        plain = (p for p in contents.times if ownership.is_link(p) and p not in contents.blobs)
        for path in (self.folder / name for name in plain):
            with contextlib.suppress(OSError):
                if path.stat().st_size == size:
                    on_reading(path)
                    if sha256_of(path) == sha256:
                        return path
        return None

    def point_main_at(self, commit: str) -> None:
        """In one step, and with the usual permissions, as others read it."""
        part = self.folder / "main.part"
        part.write_text(commit, encoding="ascii")
        (self.folder / "refs").mkdir(exist_ok=True)
        patiently(partial(part.replace, self.folder / "refs/main"))

    def delete(self, paths: Collection[str], contents: Contents) -> None:
        """A revision with a ref keeps its folder, or huggingface_hub calls the cache corrupt."""
        staying = {"snapshots", *(f"snapshots/{commit}" for commit in contents.refs.values())}
        patiently(partial(delete_together, [self.folder / path for path in paths]))
        folders = {parent for p in filter(ownership.is_link, paths) for parent in Path(p).parents}
        for folder in sorted(folders, reverse=True):  # each before the one that holds it
            if folder.name and folder.as_posix() not in staying:
                with contextlib.suppress(OSError):  # it holds something else
                    (self.folder / folder).rmdir()

    def delete_unfinished(self, blobs: Collection[str]) -> None:
        """But for those that another program is fetching now."""
        for blob in blobs:
            part = self.folder / "blobs" / (blob + UNFINISHED)
            if presence.exists(part):
                with contextlib.suppress(BlockingIOError), self.locked(blob):
                    part.unlink(missing_ok=True)

    def delete_if_empty(self) -> None:
        if set(self.contents().times) <= {"refs/main"}:
            shutil.rmtree(self.folder, ignore_errors=True)  # it may be gone, or a link


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
