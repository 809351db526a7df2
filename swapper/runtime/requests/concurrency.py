"""Holding back a key's requests while as many as its `concurrency` are under way.

They go on in runs of one model, so that a burst for two models costs two loads here too.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import anyio

from swapper.runtime.calls import Call
from swapper.scheduling.callers import Caller
from swapper.scheduling.line import Line
from swapper.system.clock import Clock

RUN_STAYS_OPEN = 1.0  # seconds after its first request has gone on

_Place = tuple[int, int]  # the numbers of its run's first request, and its own


@dataclass
class _Run:
    first: int
    closes_at: float = math.inf


@dataclass
class _Key:
    most: float
    line: Line[_Place] = field(default_factory=Line)
    runs: dict[str, _Run] = field(default_factory=dict)  # each model's latest


@dataclass(frozen=True)
class _Held:
    caller: Caller
    model: str
    run: _Run
    may_go: anyio.Event


class Concurrency:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._keys: dict[str, _Key] = {}  # by owner
        self._held: dict[_Place, _Held] = {}
        self._followers: Counter[tuple[Caller, str]] = Counter()  # those, by caller and model

    def followers(self, caller: Caller, model: str) -> int:
        """The caller's requests for the model that are held back."""
        return self._followers[caller, model]

    def change_limits(self, limits: Mapping[str, int | None]) -> None:
        """By owner. A key that isn't among them keeps the limit that its latest request had."""
        for owner, key in self._keys.items():
            if owner in limits:
                key.most = limits[owner] or math.inf
                self._let_through(key)

    @contextlib.contextmanager
    def line_up(self, call: Call, caller: Caller) -> Iterator[anyio.Event]:
        """The event is set once the call may go on."""
        key = self._keys.setdefault(call.owner, _Key(call.concurrency))
        key.most = call.concurrency
        run = key.runs.get(call.model)
        if run is None or run.closes_at < self._clock.now():
            run = key.runs[call.model] = _Run(call.progress.number)
        place = run.first, call.progress.number
        held = self._held[place] = _Held(caller, call.model, run, anyio.Event())
        self._followers[caller, call.model] += 1
        key.line.add(place, caller)
        self._let_through(key)
        try:
            yield held.may_go
        finally:
            if place in self._held:
                self._release(place)
            key.line.remove(place, self._clock.now())
            self._let_through(key)
            if key.line.is_unused:
                del self._keys[call.owner]

    def _let_through(self, key: _Key) -> None:
        while key.line and len(key.line.running) < key.most:
            self._release(key.line.take(self._clock.now()))

    def _release(self, place: _Place) -> None:
        held = self._held.pop(place)
        held.run.closes_at = min(held.run.closes_at, self._clock.now() + RUN_STAYS_OPEN)
        self._followers[held.caller, held.model] -= 1
        if not self._followers[held.caller, held.model]:
            del self._followers[held.caller, held.model]
        held.may_go.set()
