"""The one stream of events that logs, metrics and every live view read."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["model", "request", "refusal", "snapshot", "output", "notice", "warning"]


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    at: float  # wall-clock seconds
    data: dict[str, Any]


Listener = Callable[[Event], None]


class Events:
    """Listeners are called at once, and so must never wait."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []

    def publish(self, kind: Kind, /, **data: Any) -> None:
        event = Event(kind, time.time(), data)
        for listener in self._listeners:
            listener(event)

    def warn(self, message: str) -> None:
        self.publish("warning", message=message)

    def tell(self, message: str) -> None:
        self.publish("notice", message=message)

    def listen(self, listener: Listener) -> None:
        self._listeners = [*self._listeners, listener]

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listen(listener)
        try:
            yield
        finally:
            self._listeners = [other for other in self._listeners if other is not listener]
