"""Where log lines go: standard output, and a bounded history for the /logs routes."""

import contextlib
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import datetime

import msgspec

from swapper.config.types import Config
from swapper.config.values import LOG_LEVELS
from swapper.errors import printable
from swapper.telemetry.events import Event, Events
from swapper.telemetry.log_lines import sentence

KEPT_OUTPUT, MOST_UNWRITTEN = 256 << 10, 4 << 20
# llama-swap names Go's layouts.
_TIME_FORMATS = {
    "ansic": "%a %b %e %H:%M:%S %Y",
    "unixdate": "%a %b %e %H:%M:%S %Z %Y",
    "rubydate": "%a %b %d %H:%M:%S %z %Y",
    "rfc822": "%d %b %y %H:%M %Z",
    "rfc822z": "%d %b %y %H:%M %z",
    "rfc850": "%A, %d-%b-%y %H:%M:%S %Z",
    "rfc1123": "%a, %d %b %Y %H:%M:%S %Z",
    "rfc1123z": "%a, %d %b %Y %H:%M:%S %z",
    "kitchen": "%I:%M%p",
    "stamp": "%b %e %H:%M:%S",
    "stampmicro": "%b %e %H:%M:%S.%f",
    "stampnano": "%b %e %H:%M:%S.%f000",
}
_SYSLOG_LEVELS = {"debug": "<7>", "info": "<6>", "warn": "<4>", "error": "<3>"}


def _clock(at: float, layout: str) -> str:
    moment, layout = datetime.fromtimestamp(at).astimezone(), layout.lower()
    if layout.startswith("rfc3339"):
        return moment.isoformat(timespec="seconds" if layout == "rfc3339" else "microseconds")
    if layout == "stampmilli":
        return moment.strftime(_TIME_FORMATS["stampmicro"])[:-3]
    return moment.strftime(_TIME_FORMATS.get(layout, "%H:%M:%S"))


def _writes_to_journal() -> bool:
    with contextlib.suppress(OSError):
        stat = os.fstat(1)
        return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
    return False


class Tail:
    """The end of a stream of lines, in bounded memory."""

    def __init__(self, limit: int = KEPT_OUTPUT) -> None:
        self._limit, self._size = limit, 0
        self._pieces: deque[str] = deque()
        self.end = 0  # the characters that it has ever had

    def add(self, lines: str) -> None:
        if self._pieces and len(self._pieces[-1]) < 4096:  # a short string is mostly overhead
            self._pieces[-1] += lines
        else:
            self._pieces.append(lines)
        self._size, self.end = self._size + len(lines), self.end + len(lines)
        while self._size > self._limit and len(self._pieces) > 1:
            self._size -= len(self._pieces.popleft())

    def text(self) -> str:
        return "".join(self._pieces)

    def after(self, position: int) -> str:
        """All that it still has, if the position is no longer, or not yet, within that."""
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
                    data = data[os.write(sys.stdout.fileno(), data) :]
            self._written += len(text)


class Log:
    def __init__(self, events: Events, config: Config, writer: Writer) -> None:
        self.config: Callable[[], Config] = lambda: config  # the runtime's, once there is one
        self._writer = writer
        self._is_journal = _writes_to_journal()
        self.tails = {source: Tail() for source in ("all", "proxy", "upstream")}
        events.listen(self._record)

    def line(self, event: Event) -> str | None:
        """swapper's own line for the event, as /logs shows it."""
        return self._as_text(event, *said) if (said := self._sentence(event)) else None

    def _sentence(self, event: Event) -> tuple[str, str] | None:
        said, config = sentence(event), self.config()
        if said is None or LOG_LEVELS.index(said[0]) < LOG_LEVELS.index(config.log_level):
            return None
        return said[0], printable(config.redact(said[1]))

    def _as_text(self, event: Event, level: str, message: str) -> str:
        return f"{_clock(event.at, self.config().log_time_format)} {level.upper():5} {message}\n"

    def _record(self, event: Event) -> None:
        config = self.config()
        if event.kind == "output":
            source, text, said = "upstream", event.data["text"], None
        elif said := self._sentence(event):
            source, text = "proxy", self._as_text(event, *said)
        else:
            return
        self.tails["all"].add(text)
        self.tails[source].add(text)
        if config.log_to_stdout not in (source, "both"):
            return
        if config.log_format == "json":
            words = {"level": said[0], "message": said[1]} if said else {}
            record = {"time": _clock(event.at, "rfc3339nano"), "kind": event.kind, **event.data}
            safe = {k: config.redact(v) if isinstance(v, str) else v for k, v in record.items()}
            text = msgspec.json.encode(safe | words).decode() + "\n"
        elif self._is_journal and said:  # it keeps the time itself, and reads the level from this
            text = f"{_SYSLOG_LEVELS[said[0]]}{said[1]}\n"
        self._writer.write(text)
