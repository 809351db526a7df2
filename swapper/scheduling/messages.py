"""What the scheduler is told (events, in the past tense) and what it answers (actions)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from swapper.scheduling.eviction import Limits, Memory, Spec


@dataclass(frozen=True, slots=True)
class Arrived:
    """Request numbers rise with arrival. One that is tried again keeps its number and place."""

    request: int
    model: str


@dataclass(frozen=True, slots=True)
class Left:
    """The request was answered, or its client gave up, in the queue or after admission."""

    request: int
    answered: bool = False


@dataclass(frozen=True, slots=True)
class Assessed:
    model: str
    need: Memory | None
    budget: Memory | None
    load_seconds: float | None = None  # as remembered from an earlier run


@dataclass(frozen=True, slots=True)
class Measured:
    model: str
    need: Memory
    budget: Memory | None


@dataclass(frozen=True, slots=True)
class Started:
    model: str


@dataclass(frozen=True, slots=True)
class Broke:
    """The process died or hangs. Its memory stays counted until `Exited`."""

    model: str


@dataclass(frozen=True, slots=True)
class Exited:
    """The process is gone and its memory is free."""

    model: str
    failed: bool = False


@dataclass(frozen=True, slots=True)
class UnloadAsked:
    model: str
    reason: str
    outdated: bool = (
        False  # its command has changed, so even those who wait for its load go on waiting
    )


@dataclass(frozen=True, slots=True)
class Reconfigured:
    specs: Sequence[Spec]
    limits: Limits
    outdated: frozenset[str] = frozenset()  # models whose command has changed


@dataclass(frozen=True, slots=True)
class ShutdownBegan:
    pass


@dataclass(frozen=True, slots=True)
class TimePassed:
    pass


Event = (
    Arrived
    | Left
    | Assessed
    | Measured
    | Started
    | Broke
    | Exited
    | UnloadAsked
    | Reconfigured
    | ShutdownBegan
    | TimePassed
)


@dataclass(frozen=True, slots=True)
class Assess:
    """Find out what the model needs and what the budget is right now."""

    model: str


@dataclass(frozen=True, slots=True)
class Prepare:
    """The model is next, once others have made way."""

    model: str


@dataclass(frozen=True, slots=True)
class Start:
    model: str


@dataclass(frozen=True, slots=True)
class Stop:
    model: str
    reason: str


@dataclass(frozen=True, slots=True)
class Admit:
    request: int
    model: str


Rejection = Literal["never_fits", "failed", "removed", "shutting_down"]


@dataclass(frozen=True, slots=True)
class Reject:
    request: int
    model: str
    why: Rejection


Action = Assess | Prepare | Start | Stop | Admit | Reject
