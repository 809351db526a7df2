"""Choosing the next step in evaluating a conversation's next turn ahead. Pure.

That work overwrites what a regeneration or an edit of the last turn needs. So the turn's own cache
is first saved to RAM, or else it stays in its slot, and an empty slot does the work from the start.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from swapper.cache import checkpoints, next_turn
from swapper.cache.checkpoints import Checkpoint
from swapper.cache.records import Ahead, Record, Scope, Snapshot
from swapper.cache.returns import LEAST_GAIN
from swapper.cache.slots.state import Slot
from swapper.engines.capabilities import Capabilities

MOST_WORK_PER_GAIN = 20  # tokens that an empty slot may evaluate for each one that it spares


@dataclass(frozen=True)
class Forecast:
    """The tokens with which a conversation's next turn will begin."""

    scope: Scope
    conversation: str
    text: bytes  # of the turn that has ended
    allowed: frozenset[int]  # the slots that its next turn may use
    tokens: Sequence[int]
    fork: int  # as in `Ahead`
    fork_place: int  # likewise
    lacks_reasoning: bool

    def is_of(self, record: Record | None) -> bool:
        if record is None or record.conversation != self.conversation:
            return False
        return record.scope == self.scope and record.text == self.text


@dataclass(frozen=True)
class Bring:
    """Restore a snapshot into an empty slot."""

    slot: Slot
    snapshot: Snapshot


@dataclass(frozen=True)
class Keep:
    """Save the slot to RAM."""

    slot: Slot


@dataclass(frozen=True)
class Piece:
    slot: Slot
    tokens: Sequence[int]  # all that it holds afterwards
    record: Record  # likewise


@dataclass(frozen=True)
class Planner:
    forecast: Forecast
    slots: Sequence[Slot]  # all idle
    limits: Capabilities
    copies: Sequence[Snapshot]  # of the turn that has ended, as it was answered or worked ahead
    may_work_in_place: bool  # a snapshot of a slot serves all that the slot would
    fits_in_ram: bool

    def next_step(self, size: int) -> Bring | Keep | Piece | None:
        """None if all is done, or nothing can be. A piece has at most `size` tokens."""
        forecast = self.forecast
        allowed = [slot for slot in self.slots if slot.id in forecast.allowed]
        holding = [slot for slot in allowed if forecast.is_of(slot.record)]
        empty = next((slot for slot in allowed if slot.record is None), None)
        has_copy = any(not snapshot.record.ahead for snapshot in self.copies)
        for slot in holding:
            if slot.record and slot.record.ahead:
                return self._piece(slot, slot.record, size)
        if not holding:
            return self._bring()

        slot = holding[0]
        record = slot.record
        assert record
        gain = len(forecast.tokens) - self._reused_of(record)
        if gain < LEAST_GAIN or len(forecast.tokens) <= forecast.fork:
            return None
        may_overwrite = self.may_work_in_place and not self._is_window_worth_more(slot, record)
        if may_overwrite and has_copy:
            return self._piece(slot, record, size)
        if may_overwrite and self.fits_in_ram:
            return Keep(slot)
        if empty and len(forecast.tokens) <= MOST_WORK_PER_GAIN * gain:
            return self._piece(empty, record, size)
        return None

    def _is_window_worth_more(self, slot: Slot, record: Record) -> bool:
        """A live sliding window serves an edit within its last batch better than its snapshot."""
        is_live = self.limits.has_window and slot.restored < len(record.text)
        return is_live and len(self.forecast.tokens) - self.forecast.fork < checkpoints.BATCH

    def _bring(self) -> Bring | None:
        best = max(self.copies, key=lambda snapshot: bool(snapshot.record.ahead), default=None)
        if not (best and self.may_work_in_place):
            return None
        empty = slot_for_return(best.record, self.slots, self.limits)
        return Bring(empty, best) if empty and empty.id in self.forecast.allowed else None

    def _reused_of(self, answered: Record) -> int:
        """The tokens that the next turn would reuse of the cache as it was answered."""
        if answered.checkpoints is None:
            return self.forecast.fork
        return checkpoints.last_before(answered.checkpoints, self.forecast.fork).tokens

    def _piece(self, slot: Slot, source: Record, size: int) -> Piece | None:
        forecast = self.forecast
        whole = len(forecast.tokens)
        ahead = source.ahead
        start = source.tokens
        if ahead is None:
            is_beside = slot.record is None
            ahead = Ahead(
                fork=forecast.fork,
                fork_place=forecast.fork_place,
                tokens=whole,
                lacks_reasoning=forecast.lacks_reasoning,
                is_beside=is_beside,
            )
            start = 0 if is_beside else self._reused_of(source)
        if start >= whole or not _has_room(slot, whole, self.slots, self.limits):
            return None
        end = min(whole, start + size)
        found = source.checkpoints
        if found is not None:
            found = checkpoints.after_piece(found, self._point(start), self._point(end))
        record = replace(source, tokens=end, ahead=ahead, checkpoints=found, rewound=False)
        return Piece(slot, forecast.tokens[:end], record)

    def _point(self, tokens: int) -> Checkpoint:
        """About where the next turn's first `tokens` end in the text of the answered one."""
        forecast = self.forecast
        replies = next_turn.start_of_replies(forecast.text)
        if tokens <= forecast.fork:
            return Checkpoint(tokens, replies * tokens // max(1, forecast.fork))
        share = (tokens - forecast.fork) / (len(forecast.tokens) - forecast.fork)
        rest = next_turn.gist(forecast.text[replies:])
        return Checkpoint(tokens, replies + 1 + int(share * len(rest)))


def slot_for_return(record: Record, slots: Sequence[Slot], limits: Capabilities) -> Slot | None:
    """An empty slot for a conversation that no slot holds, where that costs no other its cache."""
    held = [slot.record for slot in slots if slot.record]
    if any(other.conversation == record.conversation for other in held):
        return None
    if limits.has_ram_cache and any(other.scope != record.scope for other in held):
        return None  # the server would mix them there
    empty = (slot for slot in slots if slot.record is None)
    slot = min(empty, key=lambda other: len(other.tags), default=None)
    return slot if slot and _has_room(slot, record.tokens, slots, limits) else None


def outdated_twins(used: Slot, conversation: str, slots: Sequence[Slot]) -> list[Slot]:
    """The slots that are outdated, now that one of the two that held a turn has gone on."""
    before = used.record
    twins = []
    for slot in slots:
        record = slot.record
        if record is None or slot.busy or record.conversation != conversation:
            continue
        is_overtaken = before is not None and before.ahead and before.text == record.text
        if (record.ahead and record.ahead.is_beside) or is_overtaken:
            twins.append(slot)
    return twins


def _has_room(slot: Slot, tokens: int, slots: Sequence[Slot], limits: Capabilities) -> bool:
    """Whether the slot can hold the tokens and one more, while all others keep theirs."""
    others = sum(other.tokens for other in slots if other is not slot)
    if others and limits.empties_idle_slots:
        return False
    return tokens < limits.context and tokens + others < (limits.pool or math.inf)
