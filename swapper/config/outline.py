"""Where a config file has its keys, and how it ends. A failed save can only take the end away."""

import hashlib
import sys
from dataclasses import dataclass

import yaml

from swapper.config import document
from swapper.config.document import Items


@dataclass(frozen=True)
class Outline:
    digest: str  # of its text
    key_count: int | None  # None without a list under `apiKeys`
    open_section: str  # the top-level key that more text could have continued, if any
    ends_in_value: bool  # so that the value itself could have gone on
    last_key_settings: frozenset[str] | None  # those written out, if that key could have had more


def outline_of(text: bytes) -> Outline:
    """The text must be a config that has been read without an error."""
    root = document.parse(text, "", sys.maxsize)
    keys = root.entries.get("apiKeys")
    events = list(document.events_of(text))
    open_maps = _open_maps(events)
    section = open_maps[0][-1] if open_maps else ""
    is_in_key = section == "apiKeys" and len(open_maps) > 1
    return Outline(
        digest=hashlib.sha256(text).hexdigest(),
        key_count=len(keys.items) if isinstance(keys, Items) else None,
        open_section=section,
        ends_in_value=_ends_in_value(text, events),
        last_key_settings=frozenset(open_maps[1]) if is_in_key else None,
    )


def _open_maps(events: list[yaml.Event]) -> list[list[str]]:
    """The names in each map that only the end of the file closes, from the outermost inwards."""
    if any(isinstance(event, yaml.DocumentEndEvent) and event.explicit for event in events):
        return []
    last = max((at for at, e in enumerate(events) if isinstance(e, yaml.NodeEvent)), default=-1)
    stack: list[tuple[yaml.CollectionStartEvent, list[str]]] = []
    for event in events[: last + 1]:
        if isinstance(event, yaml.NodeEvent) and stack:
            stack[-1][1].append(getattr(event, "value", ""))
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event, []))
        elif isinstance(event, yaml.CollectionEndEvent):
            stack.pop()
    return [
        children[::2]
        for start, children in stack
        if isinstance(start, yaml.MappingStartEvent) and not start.flow_style
    ]


def _ends_in_value(text: bytes, events: list[yaml.Event]) -> bool:
    if text.rstrip(b"\0").endswith((b"\n", b"\r")):  # UTF-16 adds a zero
        return False
    values = [event for event in events if isinstance(event, yaml.ScalarEvent)]
    if not values or values[-1].style in ("'", '"'):
        return False
    value_end = values[-1].end_mark
    file_end = events[-1].end_mark
    return bool(value_end and file_end and value_end.index == file_end.index)
