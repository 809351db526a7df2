"""What keeps a request from the cache that holds the most of its prompt. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from swapper.cache.prompts import shared_length
from swapper.cache.records import Record, can_restore, is_useful
from swapper.cache.slots.state import Slot, SlotRequest
from swapper.engines.capabilities import Capabilities

WORTH_TELLING = 256  # bytes that a cache must hold beyond one of the same conversation


class Cause(StrEnum):
    TOO_LONG = "its snapshot is longer than a slot's context is now"
    SLOWER = "evaluating it was quicker than restoring its snapshot"
    NO_WAY_BACK = "this snapshot can't be cut back"
    OTHER_LORA = "its cache was made with other LoRA scales"
    SLOT_TAKEN = "the slot that holds its prefix was busy or not open to it"


class Found(Protocol):
    """A cache that starts as the prompt does."""

    @property
    def record(self) -> Record: ...

    @property
    def shared(self) -> int: ...

    @property
    def own(self) -> bool: ...


@dataclass(frozen=True)
class Obstacle:
    cause: Cause
    record: Record  # of the cache that was passed over
    shared: int


def find_obstacle(
    request: SlotRequest,
    slots: Sequence[Slot],
    limits: Capabilities,
    chosen: Found | None,
    snapshots: Iterable[Found | None],
) -> Obstacle | None:
    """Why a slot or a snapshot that holds clearly more than the `chosen` cache goes unused."""
    prompt = request.asks.prompt
    least = 0
    if chosen:
        least = chosen.shared + (WORTH_TELLING if chosen.own else 0)
    found = [
        Obstacle(_why_not_restored(request, limits, other), other.record, other.shared)
        for other in snapshots
        if other and other.shared >= least and (other.own or not chosen)
    ]
    for slot in slots:
        record = slot.record
        if record is None or record.scope.owner != request.scope.owner:
            continue
        shared = shared_length(record.text, prompt.text)
        is_better = chosen is None or shared > max(least, prompt.opening_end)
        if not (is_better and is_useful(prompt, shared)):
            continue
        if record.scope != request.scope:
            found.append(Obstacle(Cause.OTHER_LORA, record, shared))
        elif chosen is None or slot.busy or slot.id not in request.allowed:
            found.append(Obstacle(Cause.SLOT_TAKEN, record, shared))
    return max(found, key=lambda obstacle: obstacle.shared, default=None)


def _why_not_restored(request: SlotRequest, limits: Capabilities, snapshot: Found) -> Cause:
    if snapshot.record.tokens > limits.context:
        return Cause.TOO_LONG
    text = request.asks.prompt.text
    if can_restore(snapshot.record, text, snapshot.shared, limits.rewind_limit):
        return Cause.SLOWER
    return Cause.NO_WAY_BACK
