"""The work that is done while users read: evaluating next turns, and swapping back."""

import math

import anyio

from swapper.cache.conversations import Outcome
from swapper.cache.evaluator import Progress
from swapper.cache.records import Scope, ToForget
from swapper.runtime.ahead.swapping import SwapAhead
from swapper.runtime.calls import Call
from swapper.runtime.models.managed import Models
from swapper.runtime.models.process import Process
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns

SHORTEST_WAIT = 0.5  # seconds for which the machine must have been idle before it evaluates
LONGEST_WAIT = 16.0
LOOK_AGAIN = 0.1  # seconds, while a model is on its way in or out


class Ahead:
    def __init__(self, services: Services, models: Models, turns: Turns) -> None:
        self._services = services
        self._clock = services.clock
        self._models = models
        self._turns = turns
        self._swap = SwapAhead(services, models, turns)
        self._idle_since = -math.inf
        self._wait = SHORTEST_WAIT
        self._working_on: str | None = None  # the conversation of the step that is under way
        self._in_the_way: str | None = None  # that of a step during which a request has come
        self._news = anyio.Event()

    # What it is told

    def note_arrival(self, call: Call) -> float:
        """A request has begun to wait. Returns the seconds that a load ahead has spared it."""
        self._in_the_way = self._working_on or self._in_the_way
        return self._swap.note_arrival(call)

    def note_reply(self, call: Call, process: Process, outcome: Outcome) -> int:
        """A request has given its slot back. Returns its tokens that were evaluated ahead."""
        grant = call.progress.grant
        asks = call.conversation
        if not (asks and grant and grant.slot is not None and self._may_evaluate):
            return 0
        if call.progress.is_forgotten:
            return 0
        evaluator = process.history.cache.evaluator
        scope = Scope(call.owner, grant.lora)
        used = evaluator.note_reply(scope, grant.conversation, grant.begun_at, asks, outcome)
        if used and self._in_the_way in (None, grant.conversation):
            self._wait = max(SHORTEST_WAIT, self._wait / 2)
            self._in_the_way = None
        if used:
            self._services.events.publish(
                "ahead", call.owner, model=call.model, action="tokens_used", tokens=used
            )
        return used

    def note_end(self, call: Call) -> None:
        """If work that was not for it has held a request up, the next begins later."""
        if self._in_the_way:
            self._wait = min(LONGEST_WAIT, self._wait * 2)
            self._in_the_way = None
        self._idle_since = self._clock.now()
        self._swap.note_end(call)
        self._news.set()

    def note_unload(self) -> None:
        """An operator wants memory free, so no model is to come back unasked."""
        self._swap.drop_guesses()

    def forget(self, to_forget: ToForget) -> None:
        for model in self._models.all():
            model.history.cache.evaluator.forget(to_forget)

    def tidy(self) -> None:
        """Give up the turns whose users have not come back, as each holds its request."""
        for model in self._models.all():
            model.history.cache.evaluator.drop_old_turns()

    # Its work

    async def run(self) -> None:
        while True:
            self._news = anyio.Event()
            pause = await self._do_next()
            if pause:
                with anyio.move_on_after(pause + 0.002):  # the loop's clock is coarser than ours
                    await self._news.wait()

    async def _do_next(self) -> float:
        """Do what is due. Returns the seconds until something else may be."""
        now = self._clock.now()
        scheduler = self._turns.scheduler
        if scheduler.model_of or scheduler.refusing:
            return math.inf
        if not scheduler.is_idle:
            return LOOK_AGAIN
        if now >= self._swap.due_at:
            await self._swap.carry_on()
            return 0
        start_at = self._idle_since + self._wait
        if now < start_at:
            return min(start_at, self._swap.due_at) - now
        process = next(filter(self._has_work, self._turns.processes()), None)
        if process is None:
            return self._swap.due_at - now
        await self._evaluate(process)
        return 0

    @property
    def _may_evaluate(self) -> bool:
        return self._services.config.ahead_settings.evaluate

    def _has_work(self, process: Process) -> bool:
        return self._may_evaluate and process.history.cache.evaluator.has_work

    async def _evaluate(self, process: Process) -> None:
        """Work on one conversation, until that is done or anything else needs the machine."""
        idle_since = self._idle_since
        began = self._clock.now()
        tokens = 0
        while True:
            progress = await self._take_step(process)
            tokens += progress.tokens
            is_free = self._turns.scheduler.is_idle and self._idle_since == idle_since
            is_swap_due = self._clock.now() >= self._swap.due_at
            if progress.is_last or is_swap_due or not (is_free and self._has_work(process)):
                break
        if tokens:
            self._services.events.publish(
                "ahead",
                progress.owner,
                model=process.model.id,
                action="evaluated",
                tokens=tokens,
                seconds=self._clock.now() - began,
            )

    async def _take_step(self, process: Process) -> Progress:
        evaluator = process.history.cache.evaluator
        self._working_on = evaluator.next_conversation
        try:
            with process.use.working():
                progress = await evaluator.take_step()
        finally:
            self._working_on = None
        process.use.owners.add(progress.owner)
        return progress
