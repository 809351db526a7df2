"""What the system shows of a running llama-server that its command doesn't. It blocks.

All but `open_files` need Linux's /proc, and find nothing elsewhere.
"""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from swapper.engines.llama import flags
from swapper.system.ports import is_listening_in
from swapper.system.process import family_of

_LIBRARY = re.compile(r"(/.*/lib(?:llama|ggml|mtmd)[^/]*?)(?: \(deleted\))?")


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="surrogateescape")
    except OSError:
        return ""


def libraries(pids: Iterable[int]) -> list[Path]:
    """The libraries of llama.cpp that the processes have loaded, which hold most of its code."""
    mapped = {line.partition(" /")[2] for pid in pids for line in _read(pid, "maps").split("\n")}
    found = (_LIBRARY.fullmatch(f"/{name}") for name in mapped)
    return sorted({Path(library[1]) for library in found if library})


def holds_a_model(pid: int) -> bool:
    return bool(libraries([pid])) or ".gguf\n" in _read(pid, "maps")


def open_files(leader: int) -> list[Path]:
    found = []
    for process in family_of(leader):
        with contextlib.suppress(psutil.Error):
            found += [Path(file.path) for file in process.open_files()]
    return found


@dataclass(frozen=True)
class Outsider:
    """A server in a container, or of another user. Anyone may read its arguments."""

    argv: tuple[str, ...]
    inner_pid: int  # in its container
    root: Path  # the way into its files
    # Its files and these need its user's rights.
    env: dict[str, str] | None
    cwd: str | None
    has_slots_mounted: bool


def outsider(slot_folder: Path | None, port: int | None) -> Outsider | None:
    """The server that has this folder mounted, or else the one that listens on this port."""
    servers = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            argv = tuple(process.cmdline())
            if flags.server_at(argv)[0] == 0:
                servers.append((process, argv))
    for process, argv in servers:
        # A line of that file has a mount's source, and then its target.
        if slot_folder and f"/{slot_folder.name} /" in _read(process.pid, "mountinfo"):
            return _describe(process, argv, has_slots_mounted=True)
    for process, argv in servers:
        if port and _shares_our_network(process.pid) and is_listening_in([process], port):
            return _describe(process, argv, has_slots_mounted=False)
    return None


def _shares_our_network(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink()
    except OSError:
        return False


def _describe(
    process: psutil.Process, argv: tuple[str, ...], *, has_slots_mounted: bool
) -> Outsider:
    nested = re.search(r"^NSpid:.*\s(\d+)$", _read(process.pid, "status"), re.MULTILINE)
    facts = process.as_dict(["environ", "cwd"])  # each is None if it is denied
    return Outsider(
        argv=argv,
        inner_pid=int(nested[1]) if nested else process.pid,
        root=Path(f"/proc/{process.pid}/root"),
        env=facts["environ"],
        cwd=facts["cwd"],
        has_slots_mounted=has_slots_mounted,
    )
