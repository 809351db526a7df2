"""Choosing a slot for a request, and what to save, erase and restore first. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from swapper.cache.conversations import Conversation
from swapper.cache.prompts import shared_length
from swapper.cache.records import Record, Snapshot, can_restore, is_continued, is_useful
from swapper.cache.slots.state import Slot, SlotRequest
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import Capabilities
from swapper.errors import Refusal, quote

CacheUse = Literal["slot", "restored", "seeded", "miss"]


@dataclass(frozen=True)
class Match:
    source: Slot | Snapshot
    record: Record
    shared: int
    own: bool  # the same conversation, and not a sibling


@dataclass(frozen=True)
class Placement:
    slot: Slot
    cache: CacheUse
    reason: str  # why some of the prompt must be evaluated again, if so
    reserved: int
    match: Match | None = None
    save: Sequence[Slot] = ()  # unless a snapshot holds them already
    erase: Sequence[Slot] = ()
    borrowed: Sequence[Slot] = ()  # held for the whole request, and overwritten


@dataclass(frozen=True)
class Blocked:
    reason: str
    by_pool: bool = False  # then nobody may overtake, or a large request would starve


class NeedsCount:
    """The pool is too tight to go by an upper bound: ask for the prompt's exact length."""


def allowed_slots(slots: Sequence[Slot], asks: Conversation) -> frozenset[int]:
    """Raises Refusal."""
    tag, asked = asks.tag, asks.slot
    if tag is None:
        allowed = {slot.id for slot in slots if not slot.tags} or {slot.id for slot in slots}
    elif not (allowed := {slot.id for slot in slots if tag in slot.tags}):
        carried = ", ".join(sorted(set().union(*(slot.tags for slot in slots)))) or "none"
        raise Refusal(
            "tag_not_found",
            f"None of this model's {len(slots)} slots has the tag {quote(tag)}. "
            f"Their tags: {carried}. Check the slot numbers in slotTags; they start at 0.",
        )
    if asked is not None and asked % len(slots) in allowed:  # the server wraps around too
        return frozenset({asked % len(slots)})
    return frozenset(allowed)


def place(
    want: SlotRequest,
    slots: Sequence[Slot],
    snapshots: Iterable[Snapshot],
    capabilities: Capabilities,
    stats: CacheStats,
    *,
    can_save: bool,
) -> Placement | Blocked | NeedsCount:
    idle = [slot for slot in slots if not slot.busy]
    free = [slot for slot in idle if slot.id in want.allowed]
    if not free:
        return Blocked("a free slot")
    if (want.alone or want.asks.choices > 1) and len(idle) < len(slots):
        return Blocked("the other slots to finish, as it needs them too", by_pool=True)

    sources = idle if can_save else free
    match = (
        _best_match(want, sources, snapshots, capabilities, stats) if want.asks.use_cache else None
    )
    target = _target(want, free, match, capabilities, stats, can_save)
    if match and not can_save and match.source is not target:
        match = _match(want, target, target.record)

    reserved, open_ended = _reservation(want, match, capabilities, stats)
    room = (capabilities.pool or 0) - sum(slot.reserved for slot in slots if slot.busy)
    others = sorted((s for s in idle if s is not target and s.record), key=_worth)
    crowded = capabilities.pool is not None and reserved + sum(s.tokens for s in others) > room
    running = len(idle) < len(slots)
    if crowded and want.exact_tokens is None and (running or (can_save and others)):
        return NeedsCount()
    if capabilities.pool and running and reserved > room:
        return Blocked("room in the shared KV pool", by_pool=True)

    erase = (
        others if capabilities.clears_idle_slots else _to_erase(others, room - reserved, crowded)
    )
    if match and match.source in erase and match.source in free and not want.asks.session:
        # The sibling would have to leave anyway, so take its place and spare a restore.
        erase = [s for s in (*erase, target) if s is not match.source and s.record]
        target = match.source

    borrowed = [slot for slot in idle if slot is not target] if want.asks.choices > 1 else []
    at_risk = [*erase, *borrowed]
    if open_ended and capabilities.pool and reserved + sum(s.tokens for s in others) > room / 2:
        at_risk += others  # a long reply makes the server drop them without a word
    if _would_lose(target, want, capabilities):
        at_risk.append(target)
    return Placement(
        slot=target,
        cache=_cache_use(match, target),
        reason=_reason(want, match, slots),
        reserved=capabilities.pool if want.alone and capabilities.pool else reserved,
        match=match,
        save=[slot for slot in dict.fromkeys(at_risk) if can_save and slot.record],
        erase=erase if can_save else [],
        borrowed=borrowed,
    )


def _match(want: SlotRequest, source: Slot | Snapshot, record: Record | None) -> Match | None:
    if record is None or record.scope != want.scope:
        return None
    shared = shared_length(record.text, want.asks.prompt.text)
    if not is_useful(want.asks.prompt, shared):
        return None
    if want.asks.session and record.session:
        return Match(source, record, shared, want.asks.session == record.session)
    editing = want.asks.transient and record.transient
    return Match(source, record, shared, editing or shared >= want.asks.prompt.opening_end)


def _best_match(
    want: SlotRequest,
    slots: Sequence[Slot],
    snapshots: Iterable[Snapshot],
    capabilities: Capabilities,
    stats: CacheStats,
) -> Match | None:
    def quality(match: Match) -> tuple[int, bool, bool, bool, int]:
        in_slot = isinstance(match.source, Slot) and match.source.id in want.allowed
        hinted = want.asks.hint is not None and match.record.hint == want.asks.hint
        return match.shared, match.own, in_slot, hinted, -match.record.tokens

    def usable(match: Match) -> bool:
        record = match.record
        gained = record.tokens_in(match.shared - (at_hand.shared if at_hand else 0))
        return (
            record.tokens <= capabilities.context
            and can_restore(record, want.asks.prompt.text, match.shared, capabilities.rewind_limit)
            and stats.worth_restoring(record.tokens, gained)
        )

    in_slots = [(slot, m) for slot in slots if (m := _match(want, slot, slot.record))]
    here = [match for slot, match in in_slots if slot.id in want.allowed]
    at_hand = max(here, key=quality, default=None)
    elsewhere = [match for slot, match in in_slots if slot.id not in want.allowed]
    elsewhere += [m for snapshot in snapshots if (m := _match(want, snapshot, snapshot.record))]
    return max([*here, *filter(usable, elsewhere)], key=quality, default=None)


def _target(
    want: SlotRequest,
    free: Sequence[Slot],
    match: Match | None,
    capabilities: Capabilities,
    stats: CacheStats,
    can_save: bool,
) -> Slot:
    for slot in free:
        record = slot.record
        if (
            record
            and want.asks.session
            and _session_of(record) == (want.scope.owner, want.asks.session)
        ):
            return slot
    if match and isinstance(match.source, Slot) and match.source in free:
        gained = match.record.tokens_in(match.shared)
        can_copy = (
            can_save
            and can_restore(
                match.record, want.asks.prompt.text, match.shared, capabilities.rewind_limit
            )
            and stats.worth_restoring(
                match.record.tokens, gained, needs_saving=not match.source.is_saved
            )
        )
        someone_elses = match.record.session not in (None, want.asks.session)
        if (match.own and not someone_elses) or (not can_copy and (can_save or not someone_elses)):
            return match.source
    return min(free, key=_worth)


def _to_erase(idle: list[Slot], spare: int, crowded: bool) -> list[Slot]:
    """The least valued slots, until the rest fit in the spare tokens."""
    count = 0
    while crowded and count < len(idle) and sum(slot.tokens for slot in idle[count:]) > spare:
        count += 1
    return idle[:count]


def _session_of(record: Record) -> tuple[str, str | None]:
    return record.scope.owner, record.session


def _worth(slot: Slot) -> tuple[bool, bool, float]:
    """Empty slots go first, and those that a session has asked to keep go last."""
    return slot.record is not None, bool(slot.record and slot.record.session), slot.used_at


def _reservation(
    want: SlotRequest, match: Match | None, capabilities: Capabilities, stats: CacheStats
) -> tuple[int, bool]:
    """Tokens for the prompt and its reply, and whether the reply may outgrow them."""
    tokens = want.exact_tokens
    if tokens is None:
        spared = max(0, match.shared - match.record.tokens) if match else 0
        tokens = want.asks.prompt.most_tokens - spared
    limit = want.asks.max_tokens or capabilities.longest_reply
    least = tokens if want.exact_tokens is not None else 0
    open_ended = limit is None or least + limit > capabilities.context
    reply = stats.generous_reply(capabilities.context) if open_ended or not limit else limit
    needed = max(tokens + reply * want.asks.choices, match.record.tokens if match else 0)
    return min(needed, capabilities.context), open_ended


def _would_lose(slot: Slot, want: SlotRequest, capabilities: Capabilities) -> bool:
    """Whether running in this slot overwrites something that may be asked for again."""
    record, text = slot.record, want.asks.prompt.text
    if record is None or (record.transient and want.asks.transient):
        return False
    if record.scope != want.scope:
        return True
    shared = shared_length(record.text, text)
    if shared == len(text) == record.prompt_end:
        # Regenerating. Saving also rewinds a hybrid, which would abort on a cache of just this.
        return capabilities.rewind_limit == 0 or 2 * shared < len(record.text)
    return not is_continued(record, text, shared)


def _cache_use(match: Match | None, target: Slot) -> CacheUse:
    if match is None:
        return "miss"
    if not match.own:
        return "seeded"
    return "slot" if match.source is target else "restored"


def _reason(want: SlotRequest, match: Match | None, slots: Sequence[Slot]) -> str:
    if not want.asks.use_cache:
        return "the request set cache_prompt to false"
    if match:
        whole = match.shared in (len(match.record.text), len(want.asks.prompt.text))
        return "" if whole else want.asks.prompt.describe_change(match.shared)
    for slot in slots:
        record = slot.record
        if record is None or record.scope.owner != want.scope.owner:
            continue
        shared = shared_length(record.text, want.asks.prompt.text)
        if is_useful(want.asks.prompt, shared):
            if record.scope != want.scope:
                return "its cache was made with other LoRA scales"
            return "the slot that holds its prefix was busy or not open to it"
        if (want.asks.session and record.session == want.asks.session) or (
            want.asks.hint and record.hint == want.asks.hint
        ):
            return want.asks.prompt.describe_change(max(shared, want.asks.prompt.content_start))
    return "no earlier prompt starts the same way"
