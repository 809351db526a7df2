"""Locks by files of their own, which are there only while they are held.

Windows can't lock a folder, and a lock on a file keeps others from reading it.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock


@dataclass(frozen=True)
class Lock:
    _file: filelock.BaseFileLock
    _locked: os.stat_result

    def is_on(self, path: Path) -> bool:
        """False once what is locked has been deleted, moved or replaced."""
        try:
            return os.path.samestat(path.stat(), self._locked)
        except OSError:
            return False

    def release(self) -> None:
        self._file.release()


def take(path: Path) -> Lock | None:
    """None if another process has it. The lock lies beside it, so that it can be deleted."""
    locked = path.stat()
    try:
        return Lock(_acquire(path.with_name(f"{path.name}.lock"), wait=False), locked)
    except BlockingIOError:
        return None


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Wait until no other process has its turn at the folder, and keep them waiting."""
    folder.stat()  # as filelock would make a missing one
    with lock_file(folder / "turn.lock", wait=True):
        yield


@contextlib.contextmanager
def lock_file(path: Path, *, wait: bool) -> Iterator[None]:
    """Raises BlockingIOError if it is taken and `wait` is false."""
    file = _acquire(path, wait=wait)
    try:
        yield
    finally:
        file.release()


def _acquire(path: Path, *, wait: bool) -> filelock.BaseFileLock:
    file = filelock.FileLock(path, thread_local=False)  # another worker thread may release it
    try:
        file.acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(errno.EAGAIN, "another program has it", str(path)) from None
    return file
