"""A slot and a request for one, as the slot scheduler sees them."""

from collections.abc import Container
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

import msgspec

from swapper.cache.conversations import Conversation
from swapper.cache.records import Record, Scope
from swapper.engines.capabilities import Fields, Lora


class Wait(StrEnum):
    """What a request waits for. Each value completes the words "waiting for"."""

    FREE_SLOT = "a free slot"
    POOL_ROOM = "room in the shared KV pool"
    OTHER_SLOTS = "the other slots to finish, as it needs them too"
    LAST_REPLY = "the server to stop its last reply, whose slot holds its cache"
    WORK_AHEAD = "a piece of work that was begun ahead"
    PREPARING = "its cache to be put in a slot"


@dataclass(frozen=True)
class Cached:
    record: Record
    is_saved: bool = False
    request: Fields | None = None  # the one that filled the slot, where a save needs it
    is_counted: bool = True  # else its tokens are an upper bound, as its reply was cut


@dataclass(frozen=True, eq=False)
class InRamCache:
    """A prompt that the server has put in its own cache, and takes out again by itself."""

    record: Record
    restored: int  # as in `Slot`


Contents = Cached | Literal["empty", "unknown"]


@dataclass(frozen=True)
class Reservation:
    """Tokens of the pool for a prompt and its reply."""

    expected: int = 0  # by what replies really use
    most: int = 0  # if the reply goes on to its limit
    survives_overflow: bool = True  # its client would not notice one


@dataclass(eq=False)
class Slot:
    id: int
    tags: frozenset[str] = frozenset()
    contents: Contents = "empty"
    lora: Lora | None = None  # the scales of its last request, if known
    window: Record | None = None  # a restored last window, before which the slot has no cells
    restored: int = 0  # bytes of its text that came from a file, and so may have no checkpoints
    used: bool = False  # whether the server has ever run anything in it
    busy: bool = False
    reserved: Reservation = Reservation()  # while busy
    lent_to: Scope | None = None  # while it is busy for a request that takes any slot
    used_at: float = 0.0

    @property
    def record(self) -> Record | None:
        return self.contents.record if isinstance(self.contents, Cached) else None

    @property
    def tokens(self) -> int:
        return self.record.tokens if self.record else 0

    @property
    def is_saved(self) -> bool:
        return isinstance(self.contents, Cached) and self.contents.is_saved

    def note_count(self, tokens: int | None) -> None:
        """Note the tokens that the server holds of a cut reply, once it has stopped it."""
        held = self.contents
        if tokens and isinstance(held, Cached) and not held.is_counted:
            record = msgspec.structs.replace(held.record, tokens=tokens)
            self.contents = replace(held, record=record, is_counted=True)

    def may_hold_other_than(self, scope: Scope) -> bool:
        return self.record.scope != scope if self.record else self.contents == "unknown"


@dataclass(eq=False)
class SlotRequest:
    number: int  # they rise with arrival
    asks: Conversation
    scope: Scope
    new_id: str = ""  # for its conversation, if that turns out to be a new one
    alone: bool = False  # it overflowed the pool beside others
    model: str = ""
    all_models: Container[str] = ()  # those that have its command share its snapshots
    started: float = 0  # wall-clock time
    place: int = 0  # in the order in which the model's turn has admitted requests
    # The slot scheduler fills in the rest.
    allowed: frozenset[int] = frozenset()
    exact_tokens: int | None = None
    waits_for: Wait = Wait.FREE_SLOT
