"""TCP ports on this machine."""

import contextlib
import itertools
import socket
from collections.abc import Container, Sequence
from pathlib import Path

import psutil

from swapper.system import descriptors
from swapper.system.process import family_of

_LISTEN = "0A"  # a socket's state in /proc/net/tcp


def is_listening(port: int) -> bool:
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError), socket.socket(family) as probe:  # IPv6 may be off
            probe.settimeout(0.2)
            probe.connect((host, port))
            return True
    return False


def _can_bind(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
    except OSError as error:
        return descriptors.ran_out(error)  # then it can't be told, and no other port is better
    return True


def choose_port(preferred: int, taken: Container[int], reserved: Container[int]) -> int:
    """The model's own port if it is free, else the next that no other model counts on."""
    for port in range(preferred, 65536):
        wanted_elsewhere = port in taken or (port != preferred and port in reserved)
        if not wanted_elsewhere and _can_bind(port) and not is_listening(port):
            return port
    return preferred


def _listens(process: psutil.Process, port: int) -> bool:
    """Raises psutil.Error and OSError."""
    if not psutil.LINUX:
        sockets = process.net_connections("tcp")
        return any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets)
    # psutil would parse every connection of the machine, and so of every waiting client.
    own = set()
    listening = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    for table in Path(f"/proc/{process.pid}/net").glob("tcp*"):
        with table.open() as lines:
            rows = map(str.split, itertools.islice(lines, 1, None))
            for row in itertools.takewhile(lambda row: row[3] == _LISTEN, rows):  # they come first
                listening.add((int(row[1][-4:], 16), f"socket:[{row[9]}]"))
    return any(number == port and name in own for number, name in listening)


def is_listening_in(processes: Sequence[psutil.Process], port: int) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if _listens(process, port):
                return True
    return False


def is_held_by_stranger(leader: int, port: int) -> bool:
    """False where that can't be seen, as for a program with capabilities of its own."""
    try:
        is_leaders = _listens(psutil.Process(leader), port)
    except (psutil.Error, OSError):
        return False
    return not (is_leaders or is_listening_in(family_of(leader)[1:], port))
