"""The requests that a model has accepted, each of which begins once a slot is free. Pure."""

import math
from collections.abc import Iterator

from swapper.scheduling.callers import Lane, Ticket
from swapper.scheduling.line import Line

SLOT_LANES = 64  # among which requests that name a slot are spread


class Backlog:
    def __init__(self) -> None:
        self._lines: dict[Lane | None, Line[int]] = {}
        self._lane_of: dict[int, Lane | None] = {}

    def __bool__(self) -> bool:
        return any(self._lines.values())

    def __iter__(self) -> Iterator[int]:
        """Those that have not begun."""
        for line in self._lines.values():
            yield from line

    def line_of(self, request: int) -> Line[int] | None:
        """The one in which the request waits."""
        line = self._lines[self._lane_of[request]] if request in self._lane_of else None
        return line if line is not None and request not in line.running else None

    def add(self, request: int, ticket: Ticket) -> None:
        lane = ticket.lane
        if lane and lane.slot is not None:
            lane = Lane(lane.tag, lane.slot % SLOT_LANES)
        if lane not in self._lines:
            self._lines[lane] = Line()
        self._lines[lane].add(request, ticket.caller)
        self._lane_of[request] = lane

    def remove(self, request: int, now: float) -> None:
        """It has ended or left. One that was never accepted is ignored."""
        if request not in self._lane_of:
            return
        lane = self._lane_of.pop(request)
        self._lines[lane].remove(request, now)
        if self._lines[lane].is_unused:
            del self._lines[lane]

    def take(self, slots: int | None, now: float) -> list[int]:
        """Begin all that have room. `slots` is None for a server that doesn't tell them."""
        begun = []
        for lane, line in self._lines.items():
            while line and len(line.running) < _room_in(lane, slots):
                begun.append(line.take(now))
        return begun


def _room_in(lane: Lane | None, slots: int | None) -> float:
    if lane is None or slots is None:
        return math.inf
    return slots if lane.slot is None else math.ceil(slots / SLOT_LANES)
