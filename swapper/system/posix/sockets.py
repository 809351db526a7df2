"""Who listens on a TCP port, and whether one can be bound."""

import contextlib
import itertools
import socket
from pathlib import Path

import psutil

PROBE_TIMEOUT = 0.2
_LISTEN = b"0A"  # a socket's state in /proc/net/tcp
_ROW = 150  # bytes in a line of that file

create_server = socket.create_server


def try_binding(port: int) -> None:
    """As a server does, which the last connections of an earlier one don't hinder."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))


def listens(process: psutil.Process, port: int) -> bool:
    """Raises psutil.Error and OSError."""
    if not psutil.LINUX:
        sockets = process.net_connections("tcp")
        return any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets)
    # psutil would parse every connection of the machine, and so of every waiting client.
    own = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    if not any(name.startswith("socket:") for name in own):
        return False
    for table in sorted(Path(f"/proc/{process.pid}/net").glob("tcp*")):
        # Listeners come first. A read beyond them has the kernel search all its other sockets.
        with table.open("rb", buffering=_ROW) as lines:
            rows = map(bytes.split, itertools.islice(lines, 1, None))
            for row in itertools.takewhile(lambda row: row[3] == _LISTEN, rows):
                if int(row[1][-4:], 16) == port and f"socket:[{int(row[9])}]" in own:
                    return True
    return False
