"""Who listens on a TCP port, and whether one can be bound.

SO_REUSEADDR is never set: here it lets a socket take a port on which another is listening.
"""

import errno
import socket

import psutil

# Windows tries a closed port again for two seconds, while an open one on loopback answers at once.
PROBE_TIMEOUT = 0.025


def _owners(port: int) -> list[int | None]:
    """The processes that listen on the port. An unknown one, as any under Wine, is None."""
    sockets = psutil.net_connections("tcp")
    listeners = (s for s in sockets if s.status == psutil.CONN_LISTEN)
    return [s.pid or None for s in listeners if s.laddr and s.laddr.port == port]


def create_server(
    address: tuple[str, int], *, family: int = socket.AF_INET, dualstack_ipv6: bool = False
) -> socket.socket:
    """As socket's. That would share a port with a program that listens on all addresses."""
    host, port = address
    for other in psutil.net_connections("tcp"):
        if other.status == psutil.CONN_LISTEN and other.laddr and other.laddr.port == port:
            is_same_family = other.family == family or dualstack_ipv6
            if is_same_family and {host, other.laddr.ip} & {"", "0.0.0.0", "::"}:
                raise OSError(errno.EADDRINUSE, "Address already in use")
    return socket.create_server(address, family=family, dualstack_ipv6=dualstack_ipv6)


def try_binding(port: int) -> None:
    """It also fails in the ranges that Hyper-V and WSL reserve."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", port))


def listens(process: psutil.Process, port: int) -> bool:
    """A listener whose owner is unknown counts as the process's own."""
    return any(owner in (process.pid, None) for owner in _owners(port))
