"""Evaluating the next turns of one model's conversations ahead, a piece at a time.

llama-server can't be interrupted within a batch, so a piece is short and is never cancelled.
Its result lies only in a slot or in RAM. A restart or a pause drops it, and no other node gets it.
"""

import contextlib
from dataclasses import dataclass

from swapper.cache import next_turn
from swapper.cache.conversations import Conversation, Outcome
from swapper.cache.forecasts import EndedTurn, forecast
from swapper.cache.prompts import ASSISTANT
from swapper.cache.records import Record, Scope, ToForget
from swapper.cache.returns import SOON, Returns
from swapper.cache.slot_driver import SlotDriver
from swapper.cache.slots import messages
from swapper.cache.slots.ahead import Forecast
from swapper.cache.slots.placement import allowed_slots
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import EngineError, Slots
from swapper.errors import Refusal
from swapper.system.clock import Clock

PIECE_SECONDS = 1.0
SMALLEST_PIECE = 16  # tokens
UNTIMED_PIECE = 128
MOST_WAITING = 8  # turns


@dataclass(frozen=True)
class Running:
    """The slots of the model's process."""

    driver: SlotDriver
    server: Slots
    mover: SnapshotMover | None


@dataclass(frozen=True)
class Progress:
    """What one step has done."""

    owner: str
    tokens: int  # that it has evaluated, and that the next turn would have had to
    is_last: bool


@dataclass
class _Job:
    turn: EndedTurn
    forecast: Forecast | None = None
    piece: int | None = None  # the tokens that its last piece has shown to take about a second


class Evaluator:
    """It lasts as long as its model's cache, so a turn that a swap has cut short is taken up."""

    def __init__(self, stats: CacheStats, clock: Clock) -> None:
        self._stats = stats
        self._clock = clock
        self._returns = Returns()
        self._jobs: dict[tuple[str, str], _Job] = {}  # by owner and conversation, the latest last
        self._running: Running | None = None

    def attach(self, running: Running | None) -> None:
        """None when the process has ended. Without snapshots, its conversations end with it."""
        if running is None and self._running and not self._running.mover:
            self._jobs.clear()
        self._running = running

    # What it is told

    def note_reply(
        self, scope: Scope, conversation: str, begun_at: float, asks: Conversation, outcome: Outcome
    ) -> int:
        """Returns how many of the tokens that were evaluated ahead the request has used."""
        key = scope.owner, conversation
        self._jobs.pop(key, None)
        usage = outcome.usage
        if not (outcome.end == "answered" and usage and asks.prompt.messages):
            return 0
        now = self._clock.now()
        text = asks.prompt.text
        used = self._returns.note_reply(scope.owner, conversation, text, outcome.reply, usage, now)
        manner = self._returns.expected_manner(scope.owner, conversation)
        if manner and outcome.could_reuse and _can_foresee(asks, outcome.reply):
            turn = EndedTurn(
                scope=scope,
                conversation=conversation,
                asks=asks,
                reply=outcome.reply,
                usage=usage,
                manner=manner,
                at=now,
                begun_at=begun_at,
            )
            self._jobs[key] = _Job(turn)
        if len(self._jobs) > MOST_WAITING:
            del self._jobs[next(iter(self._jobs))]
        return used

    def forget(self, to_forget: ToForget) -> None:
        for key, job in list(self._jobs.items()):
            turn = job.turn
            if to_forget.covers(
                turn.scope.owner, turn.conversation, turn.asks.session, turn.begun_at
            ):
                del self._jobs[key]

    def drop_old_turns(self) -> None:
        """Give up the turns whose users have not come back soon."""
        since = self._clock.now() - SOON
        self._jobs = {key: job for key, job in self._jobs.items() if job.turn.at > since}

    # Its work

    @property
    def has_work(self) -> bool:
        running = self._running
        return bool(
            self._jobs and running and running.driver.scheduler.may_work_ahead(self._clock.now())
        )

    @property
    def next_conversation(self) -> str:
        """The one that the next step is for, which is the latest to have ended a turn."""
        return next(reversed(self._jobs.values())).turn.conversation

    async def take_step(self) -> Progress:
        """Ask the template, save, restore, or evaluate one piece. It needs `has_work`."""
        running = self._running
        assert running
        key, job = next(reversed(self._jobs.items()))
        before = self._held(running, job)
        goes_on = False
        with contextlib.suppress(EngineError, Refusal):
            goes_on = await self._advance(running, job)
        after = self._held(running, job)
        tokens = 0
        if after and after.ahead:
            fork = after.ahead.fork
            goes_on &= not after.is_all_ahead
            if before and after.tokens > fork:
                tokens = after.tokens - max(fork, before.tokens if before.ahead else 0)
            if self._jobs.get(key) is job:
                self._returns.note_ahead(*key, range(fork, after.tokens))
        if not goes_on and self._jobs.get(key) is job:
            del self._jobs[key]
        return Progress(job.turn.scope.owner, tokens, not goes_on)

    async def _advance(self, running: Running, job: _Job) -> bool:
        """Returns whether there may be more to do."""
        scheduler = running.driver.scheduler
        if job.forecast is None:
            allowed = allowed_slots(scheduler.slots, job.turn.asks)
            job.forecast = await forecast(job.turn, running.server, allowed)
            return job.forecast is not None

        size = job.piece or self._first_piece()
        before = self._state(running, job)
        began = self._clock.now()
        was_taken = await running.driver.ask(messages.AheadAsked(job.forecast, size))
        seconds = self._clock.now() - began
        after = self._state(running, job)
        if not was_taken:  # a request may only have come in between
            return not scheduler.may_work_ahead(self._clock.now())
        held = self._held(running, job)
        if held and held.ahead:
            fitting = int(size * PIECE_SECONDS / max(seconds, PIECE_SECONDS / 2))
            job.piece = max(SMALLEST_PIECE, fitting)
        return after != before

    def _first_piece(self) -> int:
        """Tokens take longer further into a prompt, so it is less than the model's usual speed."""
        seconds_per_token = self._stats.evaluating.time_for(1)
        if not seconds_per_token:
            return UNTIMED_PIECE
        return max(SMALLEST_PIECE, int(0.7 * PIECE_SECONDS / seconds_per_token))

    @staticmethod
    def _state(running: Running, job: _Job) -> list[tuple[int, bool, bool]]:
        """What a step changes, unless it has failed."""
        return [
            (slot.tokens, slot.is_saved, bool(slot.record and slot.record.ahead))
            for slot in running.driver.scheduler.slots
            if job.forecast and job.forecast.is_of(slot.record)
        ]

    @staticmethod
    def _held(running: Running, job: _Job) -> Record | None:
        """The job's conversation in a slot: as far as it has been evaluated ahead, if at all."""
        records = [slot.record for slot in running.driver.scheduler.slots if slot.record]
        own = [record for record in records if job.forecast and job.forecast.is_of(record)]
        return max(own, key=lambda record: record.ahead is not None, default=None)

    # Around a swap that is made ahead

    async def save_all(self) -> bool:
        """Save every slot. Returns whether the process could now end with nothing lost."""
        running = self._running
        if not (running and running.driver.scheduler.transfers.can_write):
            return False
        await running.driver.ask(messages.SaveAsked())
        slots = running.driver.scheduler.slots
        return all(slot.is_saved or not slot.record or slot.record.ahead for slot in slots)


def _can_foresee(asks: Conversation, reply: bytes) -> bool:
    """An image has no tokens that could be sent in pieces."""
    is_plain = asks.use_cache and asks.choices == 1 and not asks.prompt.media
    follows_a_question = asks.prompt.text.endswith(ASSISTANT)  # and no prefilled reply
    return bool(asks.as_chat) and is_plain and follows_a_question and next_turn.ends_turn(reply)
