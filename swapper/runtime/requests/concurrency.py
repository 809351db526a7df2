"""Holding back a key's requests while as many as its `concurrency` are under way."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import anyio

from swapper.runtime.calls import Call
from swapper.scheduling.callers import Caller
from swapper.scheduling.line import Line
from swapper.system.clock import Clock


@dataclass
class _Key:
    most: int  # as its latest request knew it
    line: Line = field(default_factory=Line)


class Concurrency:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._keys: dict[str, _Key] = {}  # by owner
        self._held: dict[int, tuple[Call, Caller, anyio.Event]] = {}
        self._followers: Counter[tuple[Caller, str]] = Counter()  # those, by caller and model

    def followers(self, caller: Caller, model: str) -> int:
        """The caller's requests for the model that are held back."""
        return self._followers[caller, model]

    @contextlib.contextmanager
    def line_up(self, call: Call, caller: Caller) -> Iterator[anyio.Event]:
        """The event is set once the call may go on."""
        key = self._keys.setdefault(call.owner, _Key(call.concurrency))
        key.most = call.concurrency
        number = call.progress.number
        may_go = anyio.Event()
        self._held[number] = call, caller, may_go
        self._followers[caller, call.model] += 1
        key.line.add(number, caller)
        self._let_through(key)
        try:
            yield may_go
        finally:
            if number in self._held:
                self._release(number)
            key.line.remove(number, self._clock.now())
            self._let_through(key)
            if key.line.is_unused:
                del self._keys[call.owner]

    def _let_through(self, key: _Key) -> None:
        while key.line and len(key.line.running) < key.most:
            self._release(key.line.take(self._clock.now()))

    def _release(self, number: int) -> None:
        call, caller, may_go = self._held.pop(number)
        self._followers[caller, call.model] -= 1
        if not self._followers[caller, call.model]:
            del self._followers[caller, call.model]
        may_go.set()
