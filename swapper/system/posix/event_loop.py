"""uvloop, with SIGTERM and SIGINT to stop and SIGHUP to reload."""

import contextlib
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

assert sys.platform != "win32"

T = TypeVar("T")


def run(main: Callable[..., Awaitable[T]], *args: object) -> T:
    return anyio.run(main, *args, backend_options={"use_uvloop": True})


@contextlib.contextmanager
def receiving_signals() -> Iterator[AsyncIterator[int]]:
    on_hangup = signal.getsignal(signal.SIGHUP)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        yield signals
    signal.signal(signal.SIGHUP, on_hangup)  # snapshots are still being written


def asks_to_reload(number: int) -> bool:
    return number == signal.SIGHUP
