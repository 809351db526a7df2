"""Choosing a slot for a request, and what to save, erase and restore first. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from swapper.cache import checkpoints, next_turn
from swapper.cache.conversations import Conversation
from swapper.cache.prompts import shared_length
from swapper.cache.records import Record, Snapshot, can_restore, is_continued, is_useful
from swapper.cache.slots.continuity import Continued, continued_by
from swapper.cache.slots.obstacles import Obstacle, find_obstacle
from swapper.cache.slots.state import InRamCache, Reservation, Slot, SlotRequest, Wait
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import Capabilities
from swapper.errors import Refusal, quote

CacheUse = Literal["slot", "restored", "seeded", "miss"]
CHANCE_MATCH = 8  # bytes with which two different messages may well both start
MEANT_LIMIT = 2048  # tokens; agents send a larger max_tokens with every request, whatever it is
AWAITED_FOR = 120  # seconds for which a conversation is likely to go on
Stored = Snapshot | InRamCache


@dataclass(frozen=True)
class Match:
    source: Slot | Stored
    record: Record
    shared: int
    own: bool  # the same conversation, and not a sibling
    reusable: int  # of the shared bytes, those whose tokens the server would really reuse


@dataclass(frozen=True)
class Placement:
    slot: Slot
    cache: CacheUse
    obstacle: Obstacle | None  # to a cache that holds more of the prompt
    reserved: Reservation
    match: Match | None = None
    continues: Continued | None = None
    save: Sequence[Slot] = ()  # unless a snapshot holds them already
    erase: Sequence[Slot] = ()
    borrowed: Sequence[Slot] = ()  # held for the whole request, and overwritten


@dataclass(frozen=True)
class Blocked:
    reason: Wait
    by_pool: bool = False  # then nobody may overtake, or a large request would starve


class NeedsCount:
    """The pool is too tight to go by an upper bound: ask for the prompt's exact length."""


def allowed_slots(slots: Sequence[Slot], asks: Conversation) -> frozenset[int]:
    """The ids of the slots that a request's tag and `id_slot` leave it. Raises Refusal."""
    tag = asks.tag
    asked = asks.slot
    if tag is None:
        allowed = {slot.id for slot in slots if not slot.tags} or {slot.id for slot in slots}
    else:
        allowed = {slot.id for slot in slots if tag in slot.tags}
        if not allowed:
            carried = ", ".join(sorted({name for slot in slots for name in slot.tags})) or "none"
            raise Refusal(
                "tag_not_found",
                f"None of this model's {len(slots)} slots has the tag {quote(tag)}. "
                f"Their tags: {carried}. Check the slot numbers in slotTags; they start at 0.",
            )
    if asked is not None and asked % len(slots) in allowed:  # the server wraps around too
        return frozenset({asked % len(slots)})
    return frozenset(allowed)


@dataclass(frozen=True)
class Placer:
    request: SlotRequest
    slots: Sequence[Slot]
    limits: Capabilities
    stats: CacheStats
    can_save: bool
    stopping: Sequence[tuple[Slot, float]] = ()  # clients just left; seconds to the next look

    def place(self, snapshots: Sequence[Stored]) -> Placement | Blocked | NeedsCount:
        request = self.request
        pool = self.limits.pool
        can_save = self.can_save
        asks = request.asks
        idle = [slot for slot in self.slots if not slot.busy]
        free = [slot for slot in idle if slot.id in request.allowed]
        running = len(idle) < len(self.slots)
        if asks.takes_any_slot:
            return self._place_anywhere(idle)
        if not free or any(slot.lent_to for slot in self.slots):
            return Blocked(Wait.FREE_SLOT)
        if asks.use_cache and any(self._pays_to_wait(s, pause) for s, pause in self.stopping):
            return Blocked(Wait.LAST_REPLY)
        if (request.alone or asks.choices > 1) and running:
            return Blocked(Wait.OTHER_SLOTS, by_pool=True)

        match = None
        if asks.use_cache:
            match = self._best_match(idle if can_save else free, snapshots)
        target = self._target(free, match)
        if match and not can_save and match.source is not target:
            match = self._match(target)

        reservation = self._reservation(match)
        sharing = [reservation, *(slot.reserved for slot in self.slots if slot.busy)]
        # An overflow fails every running request, so it is risked only if all would survive it.
        may_risk = all(other.survives_overflow for other in sharing)
        reserved, *taken = (other.expected if may_risk else other.most for other in sharing)
        room = (pool or 0) - sum(taken)
        others = sorted((s for s in idle if s is not target and s.record), key=_worth)
        wanted = reserved + sum(slot.tokens for slot in others)
        crowded = pool is not None and wanted > room
        if crowded and request.exact_tokens is None and (running or (can_save and others)):
            return NeedsCount()
        if pool and running and reserved > room:
            return Blocked(Wait.POOL_ROOM, by_pool=True)

        erase = _to_erase(others, room - reserved) if crowded else []
        if self.limits.empties_idle_slots:
            erase = others
        if match and match.source in erase and match.source in free and not asks.session:
            # The sibling would have to leave anyway, so take its place and spare a restore.
            erase = [s for s in (*erase, target) if s is not match.source and s.record]
            target = match.source

        borrowed = [slot for slot in idle if slot is not target] if asks.choices > 1 else []
        at_risk = [*erase, *borrowed]
        if reserved < reservation.most and pool and wanted > room / 2:
            at_risk += others  # a long reply makes the server drop them without a word
        if self._would_lose(target.record, match):
            at_risk.append(target)
        save = [slot for slot in dict.fromkeys(at_risk) if can_save and slot.record]
        if request.alone and pool:
            reservation = Reservation(pool, pool)
        return Placement(
            slot=target,
            cache=_cache_use(match, target),
            obstacle=self._obstacle(match, snapshots),
            reserved=reservation,
            match=match,
            continues=self._continued(snapshots),
            save=save,
            erase=erase if can_save else [],
            borrowed=borrowed,
        )

    def _place_anywhere(self, idle: Sequence[Slot]) -> Placement | Blocked:
        """Place a request whose slot the server chooses: only beside its like, with all saved."""
        busy = [slot for slot in self.slots if slot.busy]
        if any(slot.lent_to != self.request.scope for slot in busy):
            return Blocked(Wait.OTHER_SLOTS, by_pool=True)
        if not idle or (busy and self.request.alone):
            return Blocked(Wait.FREE_SLOT, by_pool=True)
        save = [slot for slot in idle if self.can_save and slot.record and not busy]
        return Placement(idle[0], "miss", None, Reservation(), save=save)

    def _continued(self, snapshots: Sequence[Stored]) -> Continued | None:
        sources: list[Slot | Stored] = [*snapshots, *self.slots]
        return continued_by(self.request, (source.record for source in sources if source.record))

    def _match(self, source: Slot | Stored) -> Match | None:
        asks = self.request.asks
        record = source.record
        if record is None or record.scope != self.request.scope:
            return None
        shared = shared_length(record.text, asks.prompt.text)
        if not is_useful(asks.prompt, shared):
            return None
        if record.ahead:
            return self._match_ahead(source, record, shared)
        is_own = (asks.transient and record.transient) or shared >= asks.prompt.opening_end
        if asks.session and record.session:
            is_own = asks.session == record.session
        return Match(source, record, shared, is_own, self._reusable(source, record, shared))

    def _match_ahead(self, source: Slot | Stored, record: Record, shared: int) -> Match | None:
        """A cache that was evaluated ahead serves its next turn. The answered one serves others."""
        asks = self.request.asks
        text = asks.prompt.text
        ahead = record.ahead
        assert ahead
        is_here = isinstance(source, Slot) and source.id in self.request.allowed
        is_others = asks.session and record.session not in (None, asks.session)
        if is_others or not (is_here or isinstance(source, Snapshot)):
            return None
        start = next_turn.start_of_next_turn(record.text, text)
        has_other_reasoning = ahead.lacks_reasoning and shared == len(record.text)
        if start and record.tokens > ahead.fork and not has_other_reasoning:
            retold = replace(record, text=text[:start], prompt_end=start)
            return Match(source, retold, start, own=True, reusable=start + 1)
        if not is_here or ahead.is_beside or shared < asks.prompt.opening_end:
            return None
        before_fork = min(shared, ahead.fork_place)
        unchanged = before_fork * min(record.tokens, ahead.fork) // max(1, ahead.fork)
        return Match(source, record, shared, True, self._reusable(source, record, unchanged))

    def _reusable(self, source: Slot | Stored, record: Record, shared: int) -> int:
        if record.checkpoints is None or shared == len(record.text):
            return shared
        is_live_window = self.limits.has_window and isinstance(source, Slot)
        if is_live_window and record.tokens_in(len(record.text) - shared) < checkpoints.BATCH:
            return shared  # it keeps the cells of one batch beyond its window
        return checkpoints.last_within(record.checkpoints, shared).place

    def _pays_to_wait(self, slot: Slot, pause: float) -> bool:
        match = self._match(slot)  # a cut reply gives no count, so take four bytes for a token
        seconds = self.stats.evaluating.time_for(match.shared / 4) if match and match.own else 0
        return seconds is None or seconds > pause

    def _pays_to_restore(self, match: Match, at_hand: int = 0, *, must_save: bool = False) -> bool:
        record = match.record
        text = self.request.asks.prompt.text
        gained = record.tokens_in(match.shared - at_hand)
        source = match.source
        if isinstance(source, InRamCache):
            # The server takes out only a prompt of which a quarter is kept.
            return match.shared >= max(source.restored, len(record.text) / 4)
        size = source.size if isinstance(source, Snapshot) else self.stats.size_of(record.tokens)
        pays = self.stats.worth_restoring(size, gained, needs_saving=must_save)
        return pays and can_restore(record, text, match.shared, self.limits.rewind_limit)

    def _best_match(self, slots: Sequence[Slot], snapshots: Iterable[Stored]) -> Match | None:
        def is_here(match: Match) -> bool:
            return isinstance(match.source, Slot) and match.source.id in self.request.allowed

        def quality(match: Match) -> tuple[int, ...]:
            hinted = match.record.hint is not None and match.record.hint == self.request.asks.hint
            nearness = is_here(match), isinstance(match.source, InRamCache)
            lead = CHANCE_MATCH if self.limits.has_window and is_here(match) else 0
            return (
                match.reusable + lead,
                match.own,
                *nearness,
                match.shared,
                hinted,
                -match.record.tokens,
            )

        found = list(filter(None, (*map(self._match, slots), *map(self._match, snapshots))))
        at_hand = max((match.reusable for match in found if is_here(match)), default=0)
        fitting = (m for m in found if is_here(m) or m.record.tokens <= self.limits.context)
        usable = (m for m in fitting if is_here(m) or self._pays_to_restore(m, at_hand))
        return max(usable, key=quality, default=None)

    def _target(self, free: Sequence[Slot], match: Match | None) -> Slot:
        session = self.request.asks.session
        owner = self.request.scope.owner
        if match and match.record.ahead and isinstance(match.source, Slot):
            return match.source
        for slot in free if session else ():
            if slot.record and (slot.record.scope.owner, slot.record.session) == (owner, session):
                return slot
        if match and isinstance(source := match.source, Slot) and source in free:
            someone_elses = match.record.session not in (None, session)
            someone_elses |= self.can_save and not match.own and self._is_awaited(source)
            if not someone_elses and (match.own or not self.can_save or self.limits.has_window):
                return source
            if self.can_save and not self._pays_to_restore(match, must_save=not source.is_saved):
                return source

        def worth(slot: Slot) -> tuple[object, ...]:
            return not _is_undone_by(match, slot), self._is_awaited(slot), _worth(slot)

        return min(free, key=worth)

    def _is_awaited(self, slot: Slot) -> bool:
        """Whether it holds an agent between two tool calls, or a chat of another key's."""
        record = slot.record
        latest = max(other.used_at for other in self.slots)
        if record is None or slot.used_at < latest - AWAITED_FOR:
            return False
        is_anothers = record.scope.owner != self.request.scope.owner
        return record.awaits_tool or (is_anothers and not record.is_first_turn)

    def _reservation(self, match: Match | None) -> Reservation:
        asks = self.request.asks
        exact = self.request.exact_tokens
        context = self.limits.context
        spared = 0
        if match and not match.record.ahead:  # whose tokens may cover only a part of its text
            spared = max(0, match.shared - match.record.tokens)
        tokens = asks.prompt.most_tokens - spared if exact is None else exact
        limit = asks.max_tokens or self.limits.longest_reply or context
        usual = min(limit, self.stats.generous_reply(context))
        by_limit = limit if (exact or 1) + limit <= context else usual
        expected = by_limit if limit <= MEANT_LIMIT else usual

        def with_prompt(reply: int) -> int:
            needed = max(tokens + reply * asks.choices, match.record.tokens if match else 0)
            return min(needed, context)

        survives = not asks.is_streamed or asks.can_continue_on(self.limits)
        most = context if asks.prompt.media else with_prompt(limit)  # an image may take any number
        return Reservation(with_prompt(expected), most, survives)

    def _would_lose(self, record: Record | None, match: Match | None) -> bool:
        """Whether the request would overwrite a part of this record that may be needed again."""
        text = self.request.asks.prompt.text
        if record is None or (record.transient and self.request.asks.transient):
            return False
        if record.scope != self.request.scope:
            return True
        if record.ahead:  # of use only to a next turn, which its conversation has now had
            return not (match and match.own and match.record.conversation == record.conversation)
        shared = shared_length(record.text, text)
        if shared == len(text) == record.prompt_end:
            # Regenerating. Saving also rewinds a hybrid, which would abort on a cache of just this.
            return self.limits.rewind_limit == 0 or 2 * shared < len(record.text)
        return not is_continued(record, text, shared)

    def _obstacle(self, match: Match | None, stored: Sequence[Stored]) -> Obstacle | None:
        if match and match.source in self.slots and match.shared >= match.record.prompt_end:
            return None  # the usual request, which goes on in its slot
        snapshots = (self._match(source) for source in stored if isinstance(source, Snapshot))
        return find_obstacle(self.request, self.slots, self.limits, match, snapshots)


def _to_erase(idle: list[Slot], spare: int) -> list[Slot]:
    """The least valued slots, until the rest fit in the spare tokens."""
    return [slot for at, slot in enumerate(idle) if sum(s.tokens for s in idle[at:]) > spare]


def _worth(slot: Slot) -> tuple[bool, bool, bool, float]:
    """The order of taking slots: empty ones, those that were empty, and last a session's."""
    record = slot.record
    if record is None:
        return False, False, False, slot.used_at
    was_empty = record.ahead is not None and record.ahead.is_beside
    return True, not was_empty, bool(record.session), slot.used_at


def _is_undone_by(match: Match | None, slot: Slot) -> bool:
    """Whether the slot has worked ahead for a turn that the request asks for in another way."""
    record = slot.record
    if not (match and match.own and record and record.ahead):
        return False
    return record.conversation == match.record.conversation


def _cache_use(match: Match | None, target: Slot) -> CacheUse:
    if match is None:
        return "miss"
    if not match.own:
        return "seeded"
    return "slot" if match.source is target else "restored"
