"""Telling systemd how the service is, by its notify protocol."""

import contextlib
import os
import re
import socket
import sys
import time
from collections.abc import Iterator

BAD_CONFIG = 78  # EX_CONFIG: the exit status after which a unit does not try again
WHY_ABSENT = ""
if sys.platform == "win32":
    WHY_ABSENT = (
        "`swapper service` needs systemd, which Windows doesn't have. To start swapper when you "
        "sign in, press Win+R, open shell:startup, and make a shortcut there to `swapper serve`, "
        "with your flags. Delete the shortcut to undo that."
    )


def watchdog_interval() -> float | None:
    """Half the time within which systemd wants to hear from this process, if it does."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    pid = os.environ.get("WATCHDOG_PID")
    is_ours = microseconds.isdecimal() and pid in (None, str(os.getpid()))
    return int(microseconds) / 2e6 if is_ours else None


@contextlib.contextmanager
def reloading() -> Iterator[None]:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
    try:
        yield
    finally:
        notify("READY=1")


def notify(*lines: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if sys.platform != "win32" and address:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.setblocking(False)
            out.sendto("\n".join(lines).encode(), re.sub("^@", "\0", address))


def report_failure(message: str) -> None:
    """Say why swapper can't start: on standard error, and as the unit's status."""
    notify(f"STATUS={' '.join(message.splitlines())[:1000]}")
    if is_journal(sys.stderr.fileno()):
        message = re.sub(r"(?m)^", "<3>", message)  # the priority of an error
    print(message, file=sys.stderr)


def is_journal(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        stat = os.fstat(descriptor)
        return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
    return False
