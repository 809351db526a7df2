"""The slots of one running server, and the snapshots that go in and out of them."""

import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from swapper.cache.conversations import Conversation, Outcome
from swapper.cache.reasons import Explanation, Reason
from swapper.cache.records import Record, Scope, ToForget
from swapper.cache.slot_driver import SlotDriver
from swapper.cache.slots import messages
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.reuse import Habits
from swapper.cache.slots.scheduler import SentBack, ServerGone
from swapper.cache.slots.state import Cached, Slot, SlotRequest, Wait
from swapper.cache.snapshots.misses import Misses
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.cache.stats import CacheStats
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, Lora
from swapper.engines.chat_templates import drops_reasoning
from swapper.errors import Refusal
from swapper.telemetry.events import Events
from swapper.telemetry.status import SlotStatus

__all__ = ["InSlot", "SentBack", "ServerCache", "ServerGone", "SlotAsk", "SlotGrant"]


@dataclass(frozen=True)
class SlotAsk:
    """A request that waits for a slot."""

    _request: SlotRequest
    _habits: Habits

    @property
    def is_in_line(self) -> bool:
        """Whether it waits for others, and not for its own cache to be put in place."""
        return self._request.waits_for is not Wait.PREPARING


@dataclass(frozen=True)
class SlotGrant:
    """A slot that a request has been given. Its reply may correct `cache` and `explanation`."""

    _grant: Grant

    @property
    def slot(self) -> int | None:
        """The slot's id, or None where the server chooses."""
        return self._grant.placement.slot.id if self._grant.pinned else None

    @property
    def slot_to_name(self) -> int | None:
        """The slot that the request must name to the server."""
        return None if self._grant.uses_ram_cache else self.slot

    @property
    def lora(self) -> Lora:
        return self._grant.request.scope.lora

    @property
    def use_cache(self) -> bool:
        """False if the slot may hold what another key has left there."""
        return self._grant.use_cache

    @property
    def cache(self) -> str | None:
        return self._grant.cache

    def explanation(self) -> Explanation:
        """Why some of its prompt is evaluated again, if so. The first call may compare texts."""
        return self._grant.explanation()

    @property
    def conversation(self) -> str:
        return self._grant.conversation

    @property
    def begun_at(self) -> float:
        """The Unix time of its conversation's first request."""
        return self._grant.begun_at

    @property
    def seconds(self) -> float:
        """What its saves and its restore have taken."""
        return self._grant.seconds

    def note_overflow(self) -> None:
        self._grant.reason = Reason("the shared KV pool overflowed, which emptied its slot")

    def forget(self, to_forget: ToForget) -> None:
        """Its explanation is to quote none of these conversations."""
        self._grant.stop_quoting(to_forget)


@dataclass(frozen=True)
class InSlot:
    """A conversation that a slot holds."""

    slot: int
    record: Record
    is_counted: bool  # else its tokens are an upper bound
    used_at: float  # by the clock that never goes back


class ServerCache:
    def __init__(
        self,
        model: Model,
        *,
        driver: SlotDriver,
        mover: SnapshotMover | None,
        misses: Misses,
        stats: CacheStats,
        events: Events,
    ) -> None:
        """There is no `mover` for a server without snapshots."""
        self._model = model
        self._driver = driver
        self._mover = mover
        self._misses = misses
        self._events = events
        self._stats = stats
        self._slots = driver.scheduler.slots

    async def run(self) -> None:
        """Do the saves and restores, until it is cancelled."""
        await self._driver.run()

    # Requests

    def ask(
        self,
        number: int,
        conversation: Conversation,
        owner: str,
        *,
        capabilities: Capabilities,
        all_models: Container[str],
        started: float,
        alone: bool,
        place: int,
    ) -> SlotAsk:
        """Describe a request for a slot. `started` is its Unix time of arrival. Raises Refusal."""
        if conversation.choices > capabilities.slots:  # the server will refuse it
            conversation = replace(conversation, choices=1)
        request = SlotRequest(
            number=number,
            asks=conversation,
            scope=Scope(owner, _lora_for(conversation, self._model, capabilities)),
            new_id=secrets.token_hex(4),
            alone=alone,
            model=self._model.id,
            all_models=all_models,
            started=started,
            place=place,
        )
        return SlotAsk(request, _habits_of(capabilities))

    async def acquire(self, ask: SlotAsk) -> SlotGrant:
        """Wait for a slot. Raises Refusal, ServerGone or SentBack. `release` must always follow."""
        grant = await self._driver.acquire(ask._request)  # noqa: SLF001
        self._misses.explain(grant, self._slots, ask._habits, self._stats.token_counts)  # noqa: SLF001
        return SlotGrant(grant)

    def waiting_reason(self, ask: SlotAsk) -> str:
        """What a request waits for, as the end of the words "waiting for"."""
        wait = ask._request.waits_for  # noqa: SLF001
        if wait is Wait.FREE_SLOT and not any(slot.busy for slot in self._slots):
            return Wait.PREPARING.value
        if wait is Wait.FREE_SLOT and self._driver.scheduler.is_pool_full:
            return Wait.POOL_ROOM.value
        return wait.value

    def may_send_tool_call(self, number: int) -> bool:
        """Whether a tool call may go out. After an overflow, no reply goes on from within one."""
        if self._driver.scheduler.may_overflow:
            return False
        self._driver.tell(messages.ToolCallSent(number))
        return True

    def release(self, number: int, outcome: Outcome, *, is_forgotten: bool) -> None:
        had_given_up = self._stats.never_helps
        self._driver.tell(messages.Left(number, outcome, is_forgotten))
        if self._stats.never_helps and not had_given_up:
            self._events.warn(
                f'"{self._model.id}" made no use of several restored caches in a row, so it now '
                "runs without snapshots. Its chat template may change from one request to the next."
            )

    def seconds_to_evaluate(self, tokens: int) -> float:
        return self._stats.evaluating.time_for(tokens) or 0.0

    # What happens around the server

    def update(self, model: Model, tags: Sequence[frozenset[str]]) -> None:
        """Take on settings that need no restart. `tags` are by slot."""
        self._model = model
        self._driver.tell(messages.Retagged(tags))

    def note_drain(self, *, is_draining: bool) -> None:
        self._driver.tell(messages.DrainChanged(is_draining))

    def note_rivals(self, *, has_rival: bool) -> None:
        """Whether another model could need this one's place, so that saving ahead may pay."""
        if has_rival != self._driver.scheduler.has_rival:
            self._driver.tell(messages.RivalsChanged(has_rival))

    def turn_away(self, refusal: Refusal) -> None:
        """Refuse the requests that have no slot yet."""
        self._driver.tell(messages.Closed(refusal))

    def send_back(self) -> None:
        """The requests that still wait for a slot are to wait for the model's next turn."""
        self._driver.tell(messages.RecallAsked())

    def restore_last_conversation(self, owner: str | None = None) -> str | None:
        """Restore one key's latest snapshot, or anybody's. Returns its owner, if there is one."""
        snapshot = self._mover.latest(owner) if self._mover else None
        if snapshot is None:
            return None
        self._driver.tell(messages.RestoreAsked(snapshot))
        return snapshot.record.scope.owner

    async def save(self, is_meant: Callable[[Record], bool]) -> None:
        """Save the idle slots that hold these conversations now."""
        meant = {slot.id for slot in self._slots if slot.record and is_meant(slot.record)}
        await self._driver.ask(messages.SaveAsked(meant))

    async def save_before_stop(self) -> None:
        await self._driver.save_all()
        self._stats.note_stop()

    async def forget(self, to_forget: ToForget) -> set[str]:
        """Erase conversations from the slots, and return their ids."""
        return await self._driver.ask(messages.ForgetAsked(to_forget))

    def close(self, *, has_crashed: bool) -> None:
        """The server is ending. Note why each unsaved conversation will miss its cache."""
        self._driver.tell(messages.Closed(ServerGone()))
        self._misses.note_end(self._slots, has_crashed=has_crashed)

    # What it holds

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    @property
    def works_for_nobody(self) -> bool:
        """Whether the server is still generating for a client that has left."""
        return bool(self._driver.scheduler.lingering)

    def conversations(self) -> Iterator[InSlot]:
        for slot in self._slots:
            held = slot.contents
            if isinstance(held, Cached):
                yield InSlot(slot.id, held.record, held.is_counted, slot.used_at)

    def describe_slots(self, owner: str | None) -> list[SlotStatus]:
        """The slots' status. With an owner, it shows no conversation of any other."""
        return [_describe(slot, owner) for slot in self._slots]


def _lora_for(asks: Conversation, model: Model, capabilities: Capabilities) -> Lora:
    """A scale for every adapter: the tag's, else the request's, else the server's own.

    A cache is valid only for the scales that it was made with. Raises Refusal.
    """
    scales = asks.lora
    tag = model.slot_tags.get(asks.tag or "")
    if tag and tag.lora is not None:
        scales = {entry.id: entry.scale for entry in tag.lora}
        if max(scales, default=-1) >= len(capabilities.default_lora):
            raise Refusal(
                "model_failed",
                f'The tag "{asks.tag}" scales adapter {max(scales)}, but "{model.id}" has loaded '
                f"{len(capabilities.default_lora)}. Load it in its cmd; ids start at 0.",
            )
    if scales is None:
        return capabilities.default_lora
    return tuple(scales.get(index, 0.0) for index in range(len(capabilities.default_lora)))


def _habits_of(server: Capabilities) -> Habits:
    is_tried = bool(server.identity)  # its model's layers are looked at only for snapshots
    return Habits(
        needs_checkpoints=server.goes_back_by_checkpoints if is_tried else None,
        drops_reasoning=drops_reasoning(server.props),
    )


def _describe(slot: Slot, owner: str | None) -> SlotStatus:
    record = slot.record
    is_own = record is not None and record.scope.owner == owner and not slot.busy
    shown = record if owner is None or is_own else None
    return SlotStatus(
        id=slot.id,
        busy=slot.busy,
        tokens=shown.tokens if shown else 0,
        tags=sorted(slot.tags),
        session=shown.conversation if shown else None,
    )
