"""The slot scheduler's driver: it performs the actions, and brings their results back as events."""

import asyncio
import contextlib
import math
from typing import Any

import anyio

from swapper.cache.reasons import Reason
from swapper.cache.slots import messages as m
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.scheduler import POLL_PAUSES, SentBack, ServerGone, SlotScheduler
from swapper.cache.slots.state import SlotRequest
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.engines.capabilities import EngineError, Slots
from swapper.errors import Refusal, internal_error
from swapper.system.clock import Clock
from swapper.telemetry.jobs import Jobs


class SlotDriver:
    def __init__(
        self,
        scheduler: SlotScheduler,
        server: Slots,
        mover: SnapshotMover | None,
        jobs: Jobs,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self.scheduler = scheduler
        self._server = server
        self._mover = mover
        self._jobs = jobs
        self._events = jobs.events
        self._answers: dict[int, asyncio.Future[Any]] = {}  # by request number, or an event's id
        self._work: m.Work | None = None
        self._wake = anyio.Event()

    async def acquire(self, request: SlotRequest) -> Grant:
        """Wait for a slot. Raises Refusal, ServerGone or SentBack. `Left` must always be told."""
        answer: Grant | Exception = await self._ask(request.number, m.Arrived(request))
        if isinstance(answer, Refusal | ServerGone | SentBack):
            raise answer.with_traceback(None)
        if isinstance(answer, Exception):
            raise internal_error(self._events.fault("choosing a slot", answer))
        return answer

    async def ask(self, event: m.Asked) -> set[str]:
        """Wait until it has been done. Returns the conversations of its answer."""
        conversations: set[str] = await self._ask(id(event), event)
        return conversations

    async def save_all(self) -> None:
        """Save all slots before a stop. A reply whose client has left gets a moment to end."""
        with anyio.move_on_after(sum(POLL_PAUSES[:-1]) + 0.05):
            while self.scheduler.lingering and self.scheduler.transfers.is_on:
                await anyio.sleep(POLL_PAUSES[0])
        await self.ask(m.SaveAsked())
        self.tell(m.Closed(ServerGone()))

    def tell(self, event: m.Event) -> None:
        stock = self._mover.stock() if self._mover else None
        for action in self.scheduler.handle(event, self._clock.now(), stock):
            match action:
                case m.Granted(grant):
                    self._answer(grant.request.number, grant)
                case m.Refused(number, error):
                    self._answer(number, error)
                case m.Answer(asked, conversations):
                    self._answer(id(asked), conversations)
                case m.Poll(number, after):
                    self._jobs.start("watching a slot", self._poll, number, after)
                case m.Touch(snapshot, spares) if self._mover:
                    self._mover.touch(snapshot, spares)
                case m.Skip() if self._mover:
                    self._mover.note_skip(action)
                case m.Work():
                    self._work = action
        if self._work or self.scheduler.next_deadline() != math.inf:
            self._wake.set()

    async def run(self) -> None:
        """Do the scheduler's work until it is cancelled. After a fault it may be run again."""
        try:
            while True:
                work = self._work
                self._work = None
                self._wake = anyio.Event()
                if work:
                    self.tell(await self._try(work))
                    continue
                until_due = self.scheduler.next_deadline() - self._clock.now()
                with anyio.move_on_after(until_due + 0.002):  # the loop's clock is coarser
                    await self._wake.wait()
                self.tell(m.TimePassed())
        except anyio.get_cancelled_exc_class():
            self.tell(m.Closed(ServerGone()))
            raise

    async def _ask(self, key: int, event: m.Event) -> Any:
        answer = asyncio.get_running_loop().create_future()
        self._answers[key] = answer
        try:
            self.tell(event)
            return await answer
        finally:
            del self._answers[key]

    def _answer(self, key: int, value: object) -> None:
        if (answer := self._answers.get(key)) and not answer.done():
            answer.set_result(value)

    async def _poll(self, number: int, after: float) -> None:
        polled = m.Polled(number, None)
        await anyio.sleep(after)
        with self._events.containing_faults("watching a slot"), contextlib.suppress(EngineError):
            busy, tokens = await self._server.look()
            polled = m.Polled(number, busy, tokens)
        self.tell(polled)

    async def _try(self, work: m.Work) -> m.Finished:
        """Do a piece of work. No failure fails a request: at worst a prompt is evaluated again."""
        try:
            return await self._perform(work) or m.Finished()
        except EngineError as error:
            if error.status and self._mover and isinstance(work, m.Rewind):
                self._mover.note_failure(f"its server failed: {error}")
            return m.Finished(is_done=False)
        except Exception as error:
            fault = Reason(self._events.fault("moving a cache", error))
            return m.Finished(is_done=False, fault=fault)

    async def _perform(self, work: m.Work) -> m.Finished | None:
        server = self._server
        match work:
            case m.Count(asks) if asks.source is not None and not asks.prompt.media:
                return m.Finished(count=len(await server.tokens(asks.source)))
            case m.Count(asks):
                tokens = await server.tokens({"prompt": asks.prompt.text.decode(errors="replace")})
                return m.Finished(count=len(tokens) + asks.prompt.overhead)
            case m.Tokenize(request, with_next_turn=True):
                tokens, lasting = await server.lasting_tokens(request)
                return m.Finished(tokens=tokens, count=lasting)
            case m.Tokenize(request):
                return m.Finished(tokens=await server.tokens(request))
            case m.Save() if self._mover:
                return await self._mover.save(work)
            case m.Restore() if self._mover:
                return await self._mover.restore(work)
            case m.Rewind(slot, tokens, lora):
                await server.rewind(slot, tokens, lora)
            case m.Extend(slot, piece, lora):
                await server.extend(slot, piece, lora)
            case m.MoveToRamCache(lora):
                await server.move_to_ram_cache(lora)
            case m.Erase(slot):
                await server.erase(slot)
            case m.Reset(slot, lora):
                await server.reset(slot, lora)
        return None
