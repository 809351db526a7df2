"""What the slot scheduler is told (events, in the past tense) and what it answers (actions)."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from swapper.cache.conversations import Conversation, Outcome
from swapper.cache.reasons import Reason
from swapper.cache.records import Record, Snapshot, ToForget
from swapper.cache.slots.ahead import Forecast
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.state import SlotRequest
from swapper.engines.capabilities import Fields, Lora


class Event(Struct): ...


class Arrived(Event):
    request: SlotRequest


class Left(Event):
    """The request was answered, or its client gave up, at any stage."""

    number: int
    outcome: Outcome
    is_forgotten: bool = False


class ToolCallSent(Event):
    """A reply has begun a tool call, so it can't be continued any more."""

    number: int


class Polled(Event):
    number: int
    busy: set[int] | None  # None: the server didn't say
    tokens: Mapping[int, int] | None = None  # by slot, where the server tells them


class Retagged(Event):
    tags: Sequence[frozenset[str]]  # by slot


class DrainChanged(Event):
    is_draining: bool


class RivalsChanged(Event):
    has_rival: bool  # whether another model could need this one's place


class SaveAsked(Event):
    slots: Collection[int] | None = None  # None for all


class RecallAsked(Event):
    """Those who still wait in line are to wait for the model's next turn."""


class RestoreAsked(Event):
    """A snapshot is to be put in a slot before any request has come."""

    snapshot: Snapshot


class AheadAsked(Event):
    """One step towards the forecast. Its answer names the conversation if one could be taken."""

    forecast: Forecast
    size: int  # of a piece, in tokens


class ForgetAsked(Event):
    to_forget: ToForget


Asked = SaveAsked | AheadAsked | ForgetAsked  # each gets an `Answer`


class Closed(Event):
    """Whoever has no slot yet gets the error. After ServerGone, no more work is asked for."""

    error: Exception


class TimePassed(Event): ...


class Finished(Event):
    """The end of a piece of `Work`, with what it has found."""

    is_done: bool = True
    fault: Reason | None = None
    tokens: Sequence[int] = ()  # of Tokenize
    count: int = 0  # of tokens: those that Count found or Save wrote, or that last to the next turn
    is_stored: bool = False
    is_partial: bool = False  # the file held only a last window
    is_untouched: bool = False  # a restore failed before it reached the slot


class Action(Struct): ...


class Granted(Action):
    grant: Grant


class Refused(Action):
    number: int
    error: Exception


class Answer(Action):
    asked: Asked
    conversations: set[str]  # that were forgotten, or worked on


class Poll(Action):
    """Ask which slots are busy: the server may go on generating for a client that has left."""

    number: int
    after: float


class Touch(Action):
    snapshot: Snapshot
    spares: Record  # which has the same text, and so needs no save


class Skip(Action):
    record: Record
    size: int


class Work(Action):
    """A call to the server. The next is asked for only after `Finished`."""


class Count(Work):
    asks: Conversation


class Tokenize(Work):
    request: Fields
    with_next_turn: bool


class Save(Work):
    slot: int
    record: Record
    can_rewind: bool
    is_ahead: bool = False  # nobody needs it yet
    is_spare: bool = False  # as in `Snapshot`
    next_up: Snapshot | None = None  # to be restored right afterwards
    replaces: Snapshot | None = None  # saved ahead of a swap that never came


class Rewind(Work):
    slot: int
    tokens: list[int]
    lora: Lora


class Extend(Work):
    slot: int
    tokens: Sequence[int]
    lora: Lora


class Restore(Work):
    slot: int
    snapshot: Snapshot
    reset_to: Lora | None


class MoveToRamCache(Work):
    lora: Lora


class Erase(Work):
    slot: int


class Reset(Work):
    slot: int
    lora: Lora
