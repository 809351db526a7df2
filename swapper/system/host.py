"""RAM, within any cgroup limit. On Apple silicon and other unified memory it is the only device."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from swapper.system.devices import HOST, Device

# By cgroup version: the files with the limit and the use, and the reclaimable part of that use.
_V2 = ("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"
_V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"


def read(root: Path = Path("/")) -> Device:
    """File pages count as free, and so do weights that are only mapped."""
    system = psutil.virtual_memory()
    total = system.total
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
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, reclaimable = _V1 if controllers else _V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(path.lstrip("/"))
        for folder in (mount / group for group in (own, *own.parents)):
            for name in limits:
                with contextlib.suppress(OSError, ValueError):  # not there, or "max"
                    limit = int((folder / name).read_text())
                    stat = (folder / "memory.stat").read_text()
                    cache = sum(map(int, re.findall(reclaimable, stat, re.MULTILINE)))
                    yield limit, int((folder / usage).read_text()) - cache
