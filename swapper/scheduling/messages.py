"""What the scheduler is told (events, in the past tense) and what it answers (actions)."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from swapper.scheduling.callers import Ticket
from swapper.scheduling.eviction import Limits, Spec
from swapper.system.devices import Memory


class Event(Struct): ...


class Arrived(Event):
    """Request numbers rise with arrival. One that is tried again keeps its number and place."""

    request: int
    model: str
    ticket: Ticket = Ticket()
    was_held_back: bool = False  # then its model has not waited for as long as its number says


class Left(Event):
    """The request was answered, or its client gave up, in the queue or after admission."""

    request: int
    answered: bool = False
    ttl: float | None = None  # in place of the model's own, until its next request


class Assessed(Event):
    model: str
    need: Memory | None
    budget: Memory | None
    load_seconds: float | None = None  # as remembered from an earlier run
    is_doomed: bool = False  # its start would fail, so nobody is to leave for it


class PreloadAsked(Event):
    """It starts only if that costs nobody anything."""

    model: str
    until: float = math.inf  # when it must go, unless a request has come for it


class MakeWayAsked(Event):
    """Idle models are to leave for one that is expected, unless they have been asked for since."""

    model: str
    victims: Sequence[str]


class Measured(Event):
    model: str
    need: Memory
    budget: Memory | None


class Started(Event):
    model: str
    download_seconds: float = 0  # of the time that it took; the next start won't need them
    parked_need: Memory | None = None  # None if it can't park
    slots: int | None = None  # None if it doesn't tell how many requests it runs at once


class Parked(Event):
    model: str
    remains: Memory
    budget: Memory | None


class Broke(Event):
    """The process died or hangs. Its memory stays counted until `Exited`."""

    model: str


class Exited(Event):
    """The process is gone and its memory is free."""

    model: str
    failed: bool = False


class UnloadAsked(Event):
    model: str
    reason: str
    outdated: bool = False  # its command has changed, so those who wait for its load wait on


class Reconfigured(Event):
    specs: Sequence[Spec]
    limits: Limits
    outdated: frozenset[str] = frozenset()  # models whose command has changed


class ShutdownBegan(Event): ...


class Paused(Event): ...


class Resumed(Event): ...


class TimePassed(Event): ...


class Action(Struct): ...


class Assess(Action):
    """Find out what the model needs and what the budget is right now."""

    model: str


class Prepare(Action):
    """The model is next, once others have made way."""

    model: str


class Start(Action):
    model: str


class Stop(Action):
    model: str
    reason: str


class Park(Action):
    """It is answered by `Parked`, or by `Broke` and `Exited`."""

    model: str
    reason: str


class Wake(Action):
    """It is answered as `Start` is."""

    model: str


class Admit(Action):
    request: int
    model: str


class Recall(Action):
    """Its turn has closed. Admitted requests that still wait for a slot are to arrive again."""

    model: str


Rejection = Literal["never_fits", "failed", "removed", "shutting_down", "paused"]


class Reject(Action):
    request: int
    model: str
    why: Rejection
