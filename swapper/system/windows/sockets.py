"""Who listens on a TCP port, and whether one can be bound.

SO_REUSEADDR is never set: here it lets a socket take a port on which another is listening.
"""

import ctypes
import errno
import socket
import struct
import sys
from typing import NamedTuple

import psutil

assert sys.platform == "win32"

PROBE_TIMEOUT = 0.025  # an open port on loopback answers at once; see `fail_at_once`
_SIO_TCP_INITIAL_RTO = 0x98000011
_NO_RETRIES = struct.pack("<HBx", 0xFFFF, 0xFE)  # any round trip, and no SYN is sent again
_TCP_TABLE_OWNER_PID_LISTENER = 3
_ERROR_INSUFFICIENT_BUFFER = 122
_ROWS = {  # the local address, its port and the owner, in a MIB_TCP(6)ROW_OWNER_PID
    socket.AF_INET: struct.Struct("<4x4s2s10xI"),
    socket.AF_INET6: struct.Struct("<16s4x2s30xI"),
}


class _Listener(NamedTuple):
    is_on_all_addresses: bool
    pid: int  # 0 if unknown, as under Wine


def _listeners(family: socket.AddressFamily, port: int) -> list[_Listener]:
    """Raises OSError. psutil would look up every connection, and so every waiting client."""
    size = ctypes.c_ulong(1 << 14)
    error = _ERROR_INSUFFICIENT_BUFFER
    while error == _ERROR_INSUFFICIENT_BUFFER:  # it has then put the needed size in `size`
        table = ctypes.create_string_buffer(size.value)
        error = ctypes.windll.iphlpapi.GetExtendedTcpTable(
            table, ctypes.byref(size), False, family, _TCP_TABLE_OWNER_PID_LISTENER, 0
        )
    if error:
        raise ctypes.WinError(error)
    (count,) = struct.unpack_from("<I", table)
    rows = _ROWS[family].iter_unpack(table.raw[4 : 4 + count * _ROWS[family].size])
    wanted = port.to_bytes(2, "big")
    return [_Listener(not any(address), pid) for address, number, pid in rows if number == wanted]


def create_server(
    address: tuple[str, int],
    *,
    family: socket.AddressFamily = socket.AF_INET,
    dualstack_ipv6: bool = False,
) -> socket.socket:
    """As socket's. That would share a port with a program that listens on all addresses."""
    host, port = address
    wants_all = host in ("", "0.0.0.0", "::")
    for kind in _ROWS if dualstack_ipv6 else [family]:
        if any(wants_all or other.is_on_all_addresses for other in _listeners(kind, port)):
            raise OSError(errno.EADDRINUSE, "Address already in use")
    return socket.create_server(address, family=family, dualstack_ipv6=dualstack_ipv6)


def fail_at_once(connection: socket.socket) -> None:
    """Have a closed port refuse this socket at once. Windows would try again for two seconds.

    It is for loopback, which loses nothing. A Windows that can't do this stays slow.
    """
    handle = ctypes.c_void_p(connection.fileno())
    code = ctypes.c_ulong(_SIO_TCP_INITIAL_RTO)
    returned = ctypes.byref(ctypes.c_ulong())
    ioctl = ctypes.windll.ws2_32.WSAIoctl
    ioctl(handle, code, _NO_RETRIES, len(_NO_RETRIES), None, 0, returned, None, None)


def try_binding(port: int) -> None:
    """It also fails in the ranges that Hyper-V and WSL reserve."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", port))


def listens(process: psutil.Process, port: int) -> bool:
    """A listener whose owner is unknown counts as the process's own. Raises OSError."""
    return any(found.pid in (process.pid, 0) for kind in _ROWS for found in _listeners(kind, port))
