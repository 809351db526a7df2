"""Open requests: their places in line, and their use of a model and a slot."""

import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace

import anyio

from swapper.cache.conversations import Outcome
from swapper.cache.records import Scope, ToForget
from swapper.cache.slots import messages as slot_messages
from swapper.cache.slots.lora import lora_for
from swapper.cache.slots.scheduler import ServerGone
from swapper.cache.slots.state import SlotRequest
from swapper.config.types import Model
from swapper.engines.base import Server
from swapper.engines.capabilities import Fields
from swapper.engines.salting import salt_fields
from swapper.engines.settings import Setting, with_setting
from swapper.errors import Refusal, not_loaded, unknown
from swapper.runtime import misses
from swapper.runtime.calls import Call
from swapper.runtime.core import Core
from swapper.runtime.instance import Instance
from swapper.runtime.waits import WaitSampler
from swapper.scheduling import messages
from swapper.system import descriptors

SETTING_PATIENCE = 30  # seconds


@dataclass(frozen=True)
class Lease:
    model: Model
    server: Server
    wait_for_failure: Callable[[], Awaitable[str | None]]
    fields: Fields = field(default_factory=dict)  # to set in the request's body
    is_planned: bool = False  # the server must heed them, or it may use the wrong cache
    is_alone: bool = True  # so another try would have no more room
    outcome: Outcome = field(default_factory=Outcome)  # for the holder to fill in
    call: Call | None = None
    instance: Instance | None = None

    @property
    def can_continue(self) -> bool:
        asks, found = self.call and self.call.conversation, self.server.capabilities
        return bool(asks and asks.can_continue and found and found.continues_replies)

    async def keep_setting(self, setting: Setting) -> None:
        """The server has accepted it, so the model's later processes must get it too."""
        if self.instance:
            history = self.instance.history
            history.settings = with_setting(history.settings, setting)
        with anyio.CancelScope(shield=True), anyio.move_on_after(SETTING_PATIENCE):
            await self.server.note_setting(setting)

    def may_send_tool_call(self) -> bool:
        """Not while the pool may overflow, as a reply can't be continued from within a call."""
        if self.call and self.instance and (pool := self.instance.pool):
            if pool.scheduler.may_overflow:
                return False
            pool.tell(slot_messages.ToolCallSent(self.call.progress.number))
        return True


class Requests:
    def __init__(self, core: Core) -> None:
        self._core, self._most_requests = core, descriptors.most_requests()
        self._numbers = itertools.count(1)
        self._interrupts: dict[int, Callable[[Refusal], None]] = {}

    @contextlib.contextmanager
    def track(
        self, call: Call, interrupt: Callable[[Refusal], None], *, publish: bool = True
    ) -> Iterator[None]:
        """Give the call its place in line, and publish how it ended. Raises Refusal."""
        core, model = self._core, self._core.config.models.get(call.model)
        if publish and model and 0 < model.concurrency_limit <= core.open_calls[call.model]:
            message = f'"{model.id}" is at its concurrencyLimit of {model.concurrency_limit}.'
            raise Refusal("concurrency_limit", message, retry_after=1)
        if len(core.calls) >= (most := core.config.limits.queued_requests):
            message = f"{most} requests are open already, which is limits.queuedRequests."
            raise Refusal("queue_full", message, retry_after=5)
        if len(core.calls) >= self._most_requests:
            message = (
                f"{len(core.calls)} requests are open already, which is all that swapper's limit "
                "of open files allows. Raise it with `ulimit -n`, or LimitNOFILE under systemd."
            )
            raise Refusal("queue_full", message, retry_after=5)
        number = call.progress.number = next(self._numbers)
        core.calls[number], self._interrupts[number] = call, interrupt
        core.open_calls[call.model] += 1
        try:
            yield
        finally:
            del core.calls[number], self._interrupts[number]
            core.open_calls[call.model] -= 1
            if publish:
                core.events.publish("request", call.owner, **call.describe())

    def interrupt(self, number: int, refusal: Refusal) -> bool:
        """Returns whether there was such a request."""
        if interrupt := self._interrupts.get(number):
            interrupt(refusal)
        return interrupt is not None

    def owner_of(self, number: int) -> str | None:
        call = self._core.calls.get(number)
        return call.owner if call else None

    def forget(self, to_forget: ToForget) -> None:
        for call in self._core.calls.values():
            asks = call.conversation
            if asks and to_forget.covers(call.owner, None, asks.session, call.started):
                call.progress.is_forgotten = True

    def peek(self, name: str) -> Lease:
        """A lease that neither loads the model nor keeps it loaded. Raises Refusal."""
        if (instance := self._core.serving(name)) is None:
            raise not_loaded(name)
        return Lease(instance.model, instance.server, instance.wait_for_failure)

    def bypass(self, call: Call, node: str | None = None) -> None:
        """The call runs without a turn here: as a poll, on a peer, or on another node."""
        progress = call.progress
        progress.phase, progress.granted_at, progress.node = "running", time.monotonic(), node

    @contextlib.contextmanager
    def fetching_cache(self, call: Call) -> Iterator[None]:
        progress, began = call.progress, time.monotonic()
        progress.phase, progress.node = "fetching", None
        yield
        progress.restore_seconds = time.monotonic() - began

    @contextlib.asynccontextmanager
    async def lease(self, call: Call, *, alone: bool = False) -> AsyncIterator[Lease]:
        """The use of a running model, and of a slot if the call needs one. Raises Refusal."""
        while True:
            outcome = Outcome()
            with contextlib.ExitStack() as held:
                held.callback(self._leave, call, outcome)
                held.enter_context(WaitSampler(self._core, call))
                instance = await self._wait_for_turn(call)
                if call.conversation and instance.needs_restart_for(call.owner):
                    instance.history.has_several_owners = True
                    self._core.restart(call.model, "its RAM cache holds another key's prompts")
                    continue
                if call.conversation:
                    instance.owners.add(call.owner)
                    held.callback(self._free_slot, call, instance, outcome)
                with contextlib.suppress(ServerGone):
                    await instance.make_usable()
                    await self._take_slot(call, instance, alone)
                    held.enter_context(instance.leased())
                    yield self._begin(call, instance, alone, outcome)
                    return
            if self._core.serving(call.model) is instance:  # the scheduler has yet to hear of it
                await instance.gone.wait()

    async def run_alone(self, lease: Lease) -> Lease | None:
        """After an overflow, within the same turn. None if the server has gone. Raises Refusal."""
        call, instance, outcome = lease.call, lease.instance, lease.outcome
        assert call
        assert instance
        self._core.events.warn(
            f'The replies of "{call.model}" overflowed its shared KV pool, so request '
            f"{call.progress.number} goes on alone. A larger context would spare that wait."
        )
        self._free_slot(call, instance, outcome)
        outcome.end, outcome.reply, outcome.usage = "unsent", b"", None
        progress, granted_at = call.progress, call.progress.granted_at
        held_at = time.monotonic()
        with contextlib.suppress(ServerGone), WaitSampler(self._core, call):
            await self._take_slot(call, instance, alone=True)
            lease = self._begin(call, instance, True, outcome)
            if call.result.first_byte_at:
                progress.granted_at, progress.held_seconds = granted_at, time.monotonic() - held_at
            if progress.grant:
                progress.grant.reason = "the shared KV pool overflowed, which emptied its slot"
            return lease
        return None

    async def _wait_for_turn(self, call: Call) -> Instance:
        core, progress, queued_at = self._core, call.progress, time.monotonic()
        progress.phase, progress.granted_at, progress.grant = "queued", None, None
        if (model := core.config.models.get(call.model)) is None:  # a reload has just taken it
            raise unknown("model", call.model, list(core.config.models))
        if call.tag and call.tag not in (tags := core.histories[model.id].known_tags(model)):
            raise unknown("tag", call.tag, tags)
        instance = await core.admit(progress.number, call.model)
        load_began = max(instance.started_at, queued_at)
        progress.load_seconds += max(0.0, (instance.ready_at or 0) - load_began)
        return instance

    async def _take_slot(self, call: Call, instance: Instance, alone: bool) -> None:
        asks, found, progress = call.conversation, instance.server.capabilities, call.progress
        if asks and found and instance.pool:
            asks = asks if asks.choices <= found.slots else replace(asks, choices=1)
            scope = Scope(call.owner, lora_for(asks, instance.model, found))
            models = call.model, self._core.config.models
            request = SlotRequest(
                progress.number, asks, scope, secrets.token_hex(4), alone, *models, call.started
            )
            progress.phase, progress.slot_request = "slot", request
            progress.grant = await instance.pool.acquire(request)
            progress.restore_seconds += progress.grant.seconds
            misses.explain(progress.grant, instance.model, instance.history, self._core.store)

    def _begin(self, call: Call, instance: Instance, alone: bool, outcome: Outcome) -> Lease:
        progress, server, grant = call.progress, instance.server, call.progress.grant
        progress.phase, progress.granted_at = "running", time.monotonic()
        if call.conversation:
            progress.no_reuse_reason = server.why_no_reuse(is_shared=len(instance.owners) > 1)
        outcome.could_reuse = not progress.no_reuse_reason
        use_cache = outcome.could_reuse and (not grant or grant.use_cache)
        lora = grant.request.scope.lora if grant else ()
        slot = None if grant and grant.uses_ram_cache else progress.slot
        fields = server.request_fields(slot, lora, use_cache=use_cache)
        if call.conversation and not (server.capabilities or call.conversation.takes_any_slot):
            fields = {**fields, **salt_fields(instance.model, call.owner)}
        plan = fields, progress.slot is not None or not use_cache, alone
        return Lease(
            instance.model, server, instance.wait_for_failure, *plan, outcome, call, instance
        )

    def _free_slot(self, call: Call, instance: Instance, outcome: Outcome) -> None:
        events, progress, stats = self._core.events, call.progress, instance.history.stats
        if outcome.end == "answered" and call.conversation and call.conversation.prompt.messages:
            instance.history.chatted_at = time.monotonic()
        if instance.pool is None:
            return
        had_given_up = stats.never_helps
        with events.containing_faults("freeing a slot"):
            instance.pool.tell(slot_messages.Left(progress.number, outcome, progress.is_forgotten))
        spared = stats.evaluating.time_for(outcome.usage.reused if outcome.usage else 0) or 0.0
        progress.saved_seconds = max(0.0, spared - progress.restore_seconds)
        if stats.never_helps and not had_given_up:
            events.warn(
                f'"{call.model}" made no use of several restored caches in a row, so it now runs '
                "without snapshots. Its chat template may change from one request to the next."
            )

    def _leave(self, call: Call, outcome: Outcome) -> None:
        self._core.dispatch(
            messages.Left(call.progress.number, outcome.end == "answered", call.ttl)
        )
