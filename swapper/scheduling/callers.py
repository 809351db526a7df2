"""Who asks for a model, and how much. Pure."""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple

BACKLOG = 5  # open requests of one caller; a chat with its title and its tags has fewer


class Priority(IntEnum):
    LOW = 1
    NORMAL = 2
    HIGH = 3


class Caller(NamedTuple):
    owner: str = ""  # a digest of its key
    priority: Priority = Priority.NORMAL


class Lane(NamedTuple):
    """The slots that a request may use. Requests in different lanes don't wait for each other."""

    tag: str | None = None
    slot: int | None = None


class Ticket(NamedTuple):
    """What the scheduler knows of a request."""

    caller: Caller = Caller()
    lane: Lane | None = None  # None if it needs no slot
    followers: int = 0  # its caller's requests for the model that its key's concurrency holds back


class Demand(NamedTuple):
    """The highest priority among a model's callers with a backlog, and among the others, or 0."""

    backlog: int = 0
    light: int = 0

    @property
    def priority(self) -> int:
        return max(self.backlog, self.light)


class Crowd:
    """The callers of one model's open requests."""

    def __init__(self) -> None:
        self._requests: dict[Caller, int] = {}
        self._callers: Counter[tuple[bool, Priority]] = Counter()  # by whether they have a backlog

    def add(self, ticket: Ticket) -> None:
        self._change(ticket.caller, 1 + ticket.followers)

    def remove(self, ticket: Ticket) -> None:
        self._change(ticket.caller, -1 - ticket.followers)

    def _change(self, caller: Caller, requests: int) -> None:
        before = self._requests.pop(caller, 0)
        after = before + requests
        if before:
            self._callers[before >= BACKLOG, caller.priority] -= 1
        if after:
            self._callers[after >= BACKLOG, caller.priority] += 1
            self._requests[caller] = after

    @property
    def demand(self) -> Demand:
        present = [kind for kind, callers in self._callers.items() if callers]
        return Demand(
            backlog=max((priority for is_long, priority in present if is_long), default=0),
            light=max((priority for is_long, priority in present if not is_long), default=0),
        )
