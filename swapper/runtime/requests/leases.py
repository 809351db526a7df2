"""A request's way through the runtime: its place in line, its model's turn, and its slot."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from swapper.cache.conversations import Outcome
from swapper.cache.records import ToForget
from swapper.cache.server_cache import SentBack, ServerGone
from swapper.config.types import Model
from swapper.engines.base import Server
from swapper.engines.capabilities import Fields
from swapper.engines.settings import Setting
from swapper.errors import not_loaded, unknown
from swapper.runtime.ahead import Ahead
from swapper.runtime.calls import LOAD, Call, OpenCalls
from swapper.runtime.differences import Differences
from swapper.runtime.models.managed import Models
from swapper.runtime.models.process import Loaded, Process
from swapper.runtime.pauses import Pauses
from swapper.runtime.requests.concurrency import Concurrency
from swapper.runtime.requests.waits import WaitSampler
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns
from swapper.scheduling import messages
from swapper.scheduling.callers import Caller, Ticket
from swapper.system.hashing import owner_for


@dataclass(frozen=True)
class Served:
    """A model and its running server. Having one neither loads the model nor keeps it loaded."""

    model: Model
    server: Server


@dataclass(frozen=True)
class Lease(Served):
    """The use of a running model by one request, and of a slot if it needs one."""

    call: Call
    body_fields: Fields  # to set in the request's body
    must_pin: bool  # the server must heed those, or it may use the wrong cache
    runs_alone: bool  # so another try would have no more room
    outcome: Outcome  # for the holder to fill in
    should_give_way: Callable[[], bool]  # between two pieces. If so, the lease is to be given up
    _process: Process

    @property
    def can_continue(self) -> bool:
        """Whether its reply could go on from what has been sent, after an overflow."""
        asks = self.call.conversation
        found = self.server.capabilities
        return bool(asks and found and asks.can_continue_on(found))

    def may_send_tool_call(self) -> bool:
        cache = self._process.cache
        return cache is None or cache.may_send_tool_call(self.call.progress.number)

    async def keep_setting(self, setting: Setting) -> None:
        """The server has accepted it, so the model's later processes must get it too."""
        await self._process.history.standing.keep(setting, self.server)

    async def find_failure(self) -> str | None:
        """After a broken connection: what has happened to the server, if it is at fault."""
        return await self._process.find_failure()


class Requests:
    def __init__(
        self,
        *,
        services: Services,
        calls: OpenCalls,
        models: Models,
        turns: Turns,
        pauses: Pauses,
        ahead: Ahead,
        differences: Differences,
    ) -> None:
        self._ahead = ahead
        self._differences = differences
        self._services = services
        self._clock = services.clock
        self._calls = calls
        self._models = models
        self._turns = turns
        self._pauses = pauses
        self._concurrency = Concurrency(services.clock)
        self._admissions = itertools.count(1)

    # Open requests

    @contextlib.contextmanager
    def track(self, call: Call, *, publish: bool = True) -> Iterator[None]:
        """Give the call its place in line, and publish how it ended. Raises Refusal."""
        config = self._services.config
        if publish:
            self._calls.check_concurrency(call, config)
        self._calls.check_room(config)
        call.progress.number = self._calls.add(call)
        try:
            yield
        finally:
            self._calls.remove(call.progress.number)
            if publish:
                record = msgspec.to_builtins(call.describe())
                self._differences.note(call)
                self._services.events.publish("request", call.owner, **record)

    def take_on_new_limits(self) -> None:
        """After a reload, for the requests that their key's concurrency holds back."""
        keys = self._services.config.api_keys.values()
        self._concurrency.change_limits({owner_for(key.secret): key.concurrency for key in keys})

    def find(self, number: int) -> Call | None:
        return self._calls.get(number)

    def forget(self, to_forget: ToForget) -> None:
        """Nothing is to be kept of the open requests that this covers."""
        self._ahead.forget(to_forget)
        for call in self._calls:
            asks = call.conversation
            if asks and to_forget.covers(call.owner, None, asks.session, call.started):
                call.progress.is_forgotten = True

    # Requests that take no turn here

    def peek(self, name: str) -> Served:
        """Raises Refusal unless the model can answer now."""
        process = self._turns.serving(name)
        if process is None or process.loaded is None:
            raise not_loaded(name)
        return Served(process.model, process.loaded.server)

    def bypass(self, call: Call, node: str | None = None) -> None:
        """The call runs as a poll, on a peer, or on another node."""
        call.progress.phase = "running"
        call.progress.granted_at = self._clock.now()
        call.progress.node = node

    @contextlib.contextmanager
    def fetching_cache(self, call: Call) -> Iterator[None]:
        """Its cache is being brought from another node."""
        began = self._clock.now()
        call.progress.phase = "fetching"
        call.progress.node = None
        yield
        call.progress.restore_seconds = self._clock.now() - began

    # Leases

    @contextlib.asynccontextmanager
    async def within_concurrency(self, call: Call) -> AsyncIterator[None]:
        """Wait until fewer of its key's requests are under way than the key allows."""
        if not call.concurrency:
            yield
            return
        with self._concurrency.line_up(call, self._caller_of(call)) as may_go:
            if not may_go.is_set():
                call.progress.phase = "held"
                call.progress.was_held_back = True
                with self._sampling_waits(call):
                    await may_go.wait()
            yield

    @contextlib.asynccontextmanager
    async def lease(self, call: Call, *, alone: bool = False) -> AsyncIterator[Lease]:
        """Wait for the model's turn and for a slot. Raises Refusal.

        If the server ends before the request has begun, the request waits for the next one.
        """
        while True:
            outcome = Outcome()
            with contextlib.ExitStack() as held:
                call.progress.seconds_loaded_ahead += self._ahead.note_arrival(call)
                held.callback(self._leave, call, outcome)
                held.enter_context(self._sampling_waits(call))
                process = await self._wait_for_turn(call)
                if call.conversation:
                    if not self._may_share(process, call.owner):
                        continue
                    process.use.owners.add(call.owner)
                    held.callback(self._free_slot, call, process, outcome)
                with contextlib.suppress(ServerGone):
                    try:
                        loaded = await self._take_slot(call, process, alone)
                    except SentBack:
                        call.progress.was_held_back = True
                        continue
                    held.enter_context(process.use.leased())
                    yield self._begin(call, process, loaded.server, alone, outcome)
                    return
            if self._turns.serving(call.model) is process:  # the scheduler has yet to hear of it
                await process.life.gone.wait()

    async def run_alone(self, lease: Lease) -> Lease | None:
        """After an overflow, within the same turn. None if the server has gone. Raises Refusal."""
        call = lease.call
        progress = call.progress
        process = lease._process  # noqa: SLF001
        self._services.events.warn(
            f'The replies of "{call.model}" overflowed its shared KV pool, so request '
            f"{progress.number} goes on alone. A larger context would spare that wait."
        )
        self._free_slot(call, process, lease.outcome)
        lease.outcome.start_again()
        first_granted_at = progress.granted_at
        held_at = self._clock.now()
        with contextlib.suppress(ServerGone), self._sampling_waits(call):
            await self._take_slot(call, process, alone=True)
            lease = self._begin(call, process, lease.server, True, lease.outcome)
            if call.result.first_byte_at:
                progress.granted_at = first_granted_at
                progress.held_seconds = self._clock.now() - held_at
            if progress.grant:
                progress.grant.note_overflow()
            return lease
        return None

    def _sampling_waits(self, call: Call) -> WaitSampler:
        return WaitSampler(call, self._calls, self._turns.scheduler, self._models)

    async def _wait_for_turn(self, call: Call) -> Process:
        progress = call.progress
        progress.phase = "queued"
        progress.granted_at = None
        progress.grant = None
        progress.salt = {}
        queued_at = self._clock.now()
        configured = self._services.config.models
        if call.model not in configured:  # a reload has just taken it
            raise unknown("model", call.model, list(configured))
        if call.tag and call.tag not in (tags := self._models[call.model].known_tags()):
            raise unknown("tag", call.tag, tags)
        self._pauses.end_if_due()
        caller = self._caller_of(call)
        ticket = Ticket(caller, call.lane, self._concurrency.followers(caller, call.model))
        arrived = messages.Arrived(progress.number, call.model, ticket, progress.was_held_back)
        process = await self._turns.admit(arrived)
        progress.place = next(self._admissions)
        load_began = max(process.life.started_at, queued_at)
        progress.load_seconds += max(0.0, (process.life.ready_at or 0) - load_began)
        return process

    def _caller_of(self, call: Call) -> Caller:
        return Caller(call.owner, call.priority) if self._services.config.fair_share else Caller()

    def _should_give_way(self, call: Call) -> bool:
        should = self._turns.scheduler.should_give_way(call.progress.number, self._clock.now())
        call.progress.was_held_back |= should
        return should

    def _may_share(self, process: Process, owner: str) -> bool:
        """If the server's RAM cache holds another key's prompts, it is restarted without one."""
        found = process.loaded.server.capabilities if process.loaded else None
        if process.cache and found and found.ram_cache == "on" and process.use.owners - {owner}:
            process.history.cache.note_several_owners()
            self._turns.restart(process.model.id, "its RAM cache holds another key's prompts")
            return False
        return True

    async def _take_slot(self, call: Call, process: Process, alone: bool) -> Loaded:
        """Raises Refusal, ServerGone or SentBack."""
        loaded = process.loaded
        assert loaded
        config = self._services.config
        await loaded.handshake.do_before_request(config.health_check_timeout)
        progress = call.progress
        found = loaded.server.capabilities
        if call.conversation and found and loaded.cache:
            progress.slot_ask = loaded.cache.ask(
                progress.number,
                call.conversation,
                call.owner,
                capabilities=found,
                all_models=config.models,
                started=call.started,
                alone=alone,
                place=progress.place,
            )
            progress.phase = "slot"
            progress.grant = await loaded.cache.acquire(progress.slot_ask)
            progress.restore_seconds += progress.grant.seconds
        elif call.conversation and not (found or call.conversation.takes_any_slot):
            progress.salt = await loaded.salting.fields_for(call.owner)
        return loaded

    def _begin(
        self, call: Call, process: Process, server: Server, alone: bool, outcome: Outcome
    ) -> Lease:
        progress = call.progress
        progress.phase = "running"
        progress.granted_at = self._clock.now()
        process.use.is_held |= call.route == LOAD
        if call.conversation:
            progress.no_reuse_reason = server.why_no_reuse(is_shared=len(process.use.owners) > 1)
        outcome.could_reuse = not progress.no_reuse_reason

        grant = progress.grant
        use_cache = outcome.could_reuse and (grant is None or grant.use_cache)
        if grant:
            fields = server.request_fields(grant.slot_to_name, grant.lora, use_cache=use_cache)
        else:
            fields = server.request_fields(None, (), use_cache=use_cache)
        return Lease(
            model=process.model,
            server=server,
            call=call,
            body_fields={**fields, **progress.salt},
            must_pin=progress.slot is not None or not use_cache,
            runs_alone=alone,
            outcome=outcome,
            should_give_way=partial(self._should_give_way, call),
            _process=process,
        )

    def _free_slot(self, call: Call, process: Process, outcome: Outcome) -> None:
        progress = call.progress
        if outcome.end == "answered" and call.conversation and call.conversation.prompt.messages:
            self._models[call.model].note_chat()
        if cache := process.cache:
            with self._services.events.containing_faults("freeing a slot"):
                cache.release(progress.number, outcome, is_forgotten=progress.is_forgotten)
                progress.tokens_ahead = self._ahead.note_reply(call, process, outcome)
            spared = cache.seconds_to_evaluate(outcome.usage.reused if outcome.usage else 0)
            progress.saved_seconds = max(0.0, spared - progress.restore_seconds)

    def _leave(self, call: Call, outcome: Outcome) -> None:
        was_answered = outcome.end == "answered"
        self._turns.dispatch(messages.Left(call.progress.number, was_answered, call.ttl))
        self._ahead.note_end(call)
