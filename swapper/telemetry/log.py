"""Where lines of text go: a bounded history, and standard output."""

import contextlib
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable

from swapper.system import console

KEPT_OUTPUT = 256 << 10
MOST_DEFERRED = 2500  # lines; about as many of the access log's as KEPT_OUTPUT holds
MOST_UNWRITTEN = 4 << 20


class Tail:
    """The end of a stream of lines, in bounded memory."""

    def __init__(self, limit: int = KEPT_OUTPUT) -> None:
        self._limit = limit
        self._size = 0
        self._pieces: deque[str] = deque()
        self._deferred: deque[Callable[[], str]] = deque(maxlen=MOST_DEFERRED)
        self._end = 0

    @property
    def end(self) -> int:
        """The characters that it has ever had."""
        self._catch_up()
        return self._end

    def add(self, lines: str) -> None:
        self._catch_up()
        self._append(lines)

    def add_when_read(self, make_line: Callable[[], str]) -> None:
        """A line that is pushed out before anyone reads it is never made."""
        self._deferred.append(make_line)

    def _catch_up(self) -> None:
        while self._deferred:
            self._append(self._deferred.popleft()())

    def _append(self, lines: str) -> None:
        if self._pieces and len(self._pieces[-1]) < 4096:  # a short string is mostly overhead
            self._pieces[-1] += lines
        else:
            self._pieces.append(lines)
        self._size += len(lines)
        self._end += len(lines)
        while self._size > self._limit and len(self._pieces) > 1:
            self._size -= len(self._pieces.popleft())

    def text(self) -> str:
        self._catch_up()
        return "".join(self._pieces)

    def after(self, position: int) -> str:
        """The text after the position, or all that is kept if the position lies outside that."""
        missing = self.end - position
        return "" if not missing else self.text()[-missing if missing > 0 else 0 :]


class Writer:
    """Writes in a thread and drops what piles up, so that a stuck reader stops nothing."""

    def __init__(self) -> None:
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._queued = self._written = self._dropped = 0  # each changed by one thread only
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        if self._queued - self._written > MOST_UNWRITTEN:
            self._dropped += text.count("\n")
            return
        if self._dropped:
            text = f"({self._dropped} lines were dropped: the log was not read)\n{text}"
            self._dropped = 0
        self._queued += len(text)
        self._texts.put(text)

    def close(self) -> None:
        self._texts.put(None)
        self._thread.join(timeout=2)

    def _run(self) -> None:
        while (text := self._texts.get()) is not None:
            data = memoryview(text.encode(errors="replace"))
            with contextlib.suppress(OSError):
                while data:
                    data = data[console.write(sys.stdout.fileno(), data) :]
            self._written += len(text)
