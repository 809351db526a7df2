"""Server-sent events."""

import re
from typing import Any

import msgspec

CONTENT_TYPE = "text/event-stream"
_BLANK_LINE = re.compile(rb"\n\r?\n")


class Splitter:
    """Holds back an unfinished event, so that an error event can always follow what was sent."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        if not self._held and chunk.endswith(b"\n\n"):
            return chunk
        searched = max(0, len(self._held) - 2)
        self._held += chunk
        ends = (blank.end() for blank in _BLANK_LINE.finditer(self._held, searched))
        return self._take(max(ends, default=0))

    def rest(self) -> bytes:
        return self._take(len(self._held))

    def _take(self, count: int) -> bytes:
        taken = bytes(self._held[:count])
        del self._held[:count]
        return taken


def payloads(events: bytes) -> list[bytes]:
    if events.startswith(b"data:") and events[events.find(b"\n") :] == b"\n\n":  # one token, mostly
        return [events[5:].strip()]
    found = (
        [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
        for event in _BLANK_LINE.split(events)
    )
    return [b"\n".join(lines) for lines in found if lines]


def split(events: bytes) -> list[bytes]:
    return [event + b"\n\n" for event in _BLANK_LINE.split(events) if event.strip()]


def event(data: Any, name: str | None = None) -> bytes:
    head = b"event: " + name.encode() + b"\n" if name else b""
    return head + b"data: " + msgspec.json.encode(data) + b"\n\n"


def named(data: dict[str, Any]) -> bytes:
    """An event that repeats its type as its name, as Anthropic's and the Responses API's do."""
    return event(data, data["type"])
