"""TCP ports on this machine."""

import contextlib
import socket
from collections.abc import Container, Sequence

import psutil

from swapper.system import descriptors, sockets
from swapper.system.process import family_of


def is_listening(port: int) -> bool:
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError), socket.socket(family) as probe:  # IPv6 may be off
            probe.settimeout(sockets.PROBE_TIMEOUT)
            probe.connect((host, port))
            return True
    return False


def _can_bind(port: int) -> bool:
    try:
        sockets.try_binding(port)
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


def is_listening_in(processes: Sequence[psutil.Process], port: int) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if sockets.listens(process, port):
                return True
    return False


def is_held_by_stranger(leader: int, port: int) -> bool:
    """False where that can't be seen, as for a program with capabilities of its own."""
    try:
        is_leaders = sockets.listens(psutil.Process(leader), port)
    except (psutil.Error, OSError):
        return False
    return not (is_leaders or is_listening_in(family_of(leader)[1:], port))
