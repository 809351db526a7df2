"""One model, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

from swapper.scheduling.eviction import Spec

Phase = Literal["stopped", "starting", "ready", "stopping"]
State = Literal["stopped", "starting", "ready", "draining", "stopping", "failed"]

FREE_FAILURES = 2
MAX_BACKOFF = 30.0


@dataclass
class Turn:
    """One process of the model, from its start until its memory is free."""

    spec: Spec  # as it was started; a reload doesn't change what a process holds
    started_at: float
    phase: Phase = "starting"
    ready_at: float = 0.0
    admitted: set[int] = field(default_factory=set)
    claimed_by: str | None = None  # the waiting model that needs it gone
    unload_reason: str | None = None  # set when it must go whoever waits
    outdated: bool = False

    @property
    def leaving(self) -> bool:
        return self.claimed_by is not None or self.unload_reason is not None

    @property
    def must_go(self) -> bool:
        return self.phase == "stopping" or self.unload_reason is not None


@dataclass
class Wait:
    """Requests that wait for the model's next turn."""

    since: int  # the number of the request that began the wait, even if that one has left
    began_at: float
    passed_by: set[str]  # models that have had their one turn ahead of it
    requests: set[int] = field(default_factory=set)
    assessment: Literal["due", "running", "done"] = "due"
    is_announced: bool = False
    behind: tuple[str, ...] = ()  # who is in its way, for people to read


@dataclass
class ModelState:
    spec: Spec
    turn: Turn | None = None
    removed: bool = False
    last_used: float = 0.0
    replied_at: float | None = None  # its last reply's end, until the next request comes
    gap: float | None = None  # between the last such pair
    load_seconds: float | None = None
    failures: int = 0  # in a row, with no answer in between
    failed_at: float | None = None

    @property
    def retry_at(self) -> float:
        if self.failed_at is None or self.failures <= FREE_FAILURES:
            return 0.0
        return self.failed_at + min(2.0 ** min(self.failures - FREE_FAILURES - 1, 10), MAX_BACKOFF)

    @property
    def state(self) -> State:
        if self.turn is None:
            return "stopped" if self.failed_at is None else "failed"
        return "draining" if self.turn.phase == "ready" and self.turn.leaving else self.turn.phase
