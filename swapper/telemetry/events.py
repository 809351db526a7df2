"""The one stream of events that logs, metrics and every live view read."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import anyio

from swapper.system.clock import Clock

Kind = Literal[
    "model",
    "request",
    "refusal",
    "http",
    "snapshot",
    "ahead",
    "pause",
    "forgetting",
    "output",
    "notice",
    "warning",
    "fault",
]


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    at: float  # wall-clock seconds
    data: dict[str, Any]
    owner: str = ""  # of a request; apart from the data, as it is never shown


Listener = Callable[[Event], None]


class Events:
    """Listeners are called at once, and so must never wait."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._listeners: list[Listener] = []

    def publish(self, kind: Kind, owner: str = "", /, **data: Any) -> None:
        event = Event(kind, self._clock.wall(), data, owner)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:  # whoever publishes may be in the middle of a decision
                if kind != "fault":
                    self.fault("recording an event", error)

    def fault(self, job: str, error: Exception) -> str:
        """Log and count an exception that nothing expected. Returns some words for a user."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else None
        trace = "" if cause else "".join(traceback.format_exception(error))
        summary = f"a fault in {job} ({cause or type(error).__name__})"
        self.publish("fault", job=job, message=f"swapper goes on after {summary}. {trace}".strip())
        return summary

    @contextlib.contextmanager
    def containing_faults(self, job: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault(job, error)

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

    async def wait_for(self, kind: Kind) -> None:
        """Return after the next event of this kind."""
        heard = anyio.Event()

        def notice(event: Event) -> None:
            if event.kind == kind:
                heard.set()

        with self.listening(notice):
            await heard.wait()
