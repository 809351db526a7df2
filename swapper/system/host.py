"""RAM, within any cgroup limit. On Apple silicon and other unified memory it is the only device."""

import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import psutil

from swapper.system import macos
from swapper.system.devices import HOST, Device

# By cgroup version: the files with the limit and the use, and the reclaimable part of that use.
_V2 = ("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"
_V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"
_NO_LIMIT = 1 << 62  # version 1 has a larger number where version 2 says "max"


def read(root: Path = Path("/")) -> Device:
    """File pages count as free, and so do weights that are only mapped."""
    system = psutil.virtual_memory()
    total = system.total
    if macos.is_here():  # where `available` leaves out much that a model can have
        return Device(HOST, total, macos.held_memory(getattr(system, "wired", 0)))
    free = system.available
    for limit, used in _cgroup_limits(root):
        total = min(total, limit)
        free = min(free, limit - used)
    return Device(HOST, total, total - max(free, 0))


def in_use() -> int:
    """The whole machine's use with mapped files, for a server that we can't see."""
    system = psutil.virtual_memory()
    mapped = 0
    with contextlib.suppress(OSError):
        if found := re.search(r"^Mapped:\s*(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE):
            mapped = int(found[1]) * 1024
    return system.total - system.available + mapped


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit that is set, with the use that counts against it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text()
    except OSError:
        return
    for file, usage, reclaimable in _limit_files(root, memberships):
        with contextlib.suppress(OSError, ValueError):  # not there, or "max"
            limit = int(file.read_bytes())
            if limit < _NO_LIMIT:
                stat = file.with_name("memory.stat").read_text()
                cache = sum(map(int, re.findall(reclaimable, stat, re.MULTILINE)))
                yield limit, int(file.with_name(usage).read_text()) - cache


@lru_cache(maxsize=4)  # each swap reads them
def _limit_files(root: Path, memberships: str) -> list[tuple[Path, str, str]]:
    """Each file that may hold a limit, with the name of the use's, and the pattern of its cache."""
    found = []
    for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines()):
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, reclaimable = _V1 if controllers else _V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            found += [(mount / group / name, usage, reclaimable) for name in limits]
    return found
