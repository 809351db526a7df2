"""Bringing back the model that a caller is likely to ask for next, while its user reads."""

import math
from collections import defaultdict
from dataclasses import dataclass

from swapper.runtime.calls import LOAD, Call
from swapper.runtime.models.managed import Models
from swapper.runtime.models.process import Process
from swapper.runtime.services import Services
from swapper.runtime.turns import Turns
from swapper.scheduling import messages
from swapper.scheduling.habits import SHORTEST_PAUSE, Guess, Habits

LATELY = 15 * 60  # seconds for which a key's use of a model keeps others' guesses off it


@dataclass
class _Swap:
    """One that has been made ahead, until a request shows whether it was right."""

    guess: Guess
    victims: list[str]
    has_restored: bool = False


class SwapAhead:
    def __init__(self, services: Services, models: Models, turns: Turns) -> None:
        self._services = services
        self._clock = services.clock
        self._models = models
        self._turns = turns
        self._scheduler = turns.scheduler
        self._habits = Habits()
        self._guesses: dict[str, tuple[Guess, Process]] = {}  # by owner, with what answered last
        self._open: set[Call] = set()  # of which the habits have been told
        self._made: _Swap | None = None
        self._used_at: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by model and owner
        self._expires_at: dict[str, float] = {}  # by the ttl that its last request left each model

    # What it is told

    def note_arrival(self, call: Call) -> float:
        """Returns the seconds of loading that a load ahead has spared the request."""
        if not self._shows_habit(call):
            return 0.0
        self._open.add(call)
        self._guesses.pop(call.owner, None)
        self._habits.note_arrival(call.owner, call.model, self._clock.now())
        made = self._made
        if made is None:
            return 0.0
        spared = 0.0
        is_right = call.model == made.guess.model
        is_wrong = call.model in made.victims or call.owner == made.guess.owner
        if is_right and call.model in self._scheduler.turns:
            self._services.events.publish("ahead", call.owner, model=call.model, action="load_used")
            spared = self._seconds_loaded(call.model)
        elif is_wrong and call.owner != made.guess.owner:
            self._habits.note_wrong_guess(made.guess)
        if is_right or is_wrong:
            self._made = None
        return spared

    def _seconds_loaded(self, name: str) -> float:
        """How long the model's load has taken, or has taken so far."""
        turn = self._scheduler.turns[name]
        return (turn.ready_at or self._clock.now()) - turn.started_at

    def note_end(self, call: Call) -> None:
        now = self._clock.now()
        model = self._models[call.model]
        ttl = call.ttl
        if ttl is None:
            ttl = model.configured.ttl or math.inf
        self._expires_at[call.model] = now + ttl
        if call.route == LOAD:
            self.drop_guesses()
        else:
            self._used_at[call.model][call.owner] = now
        if call in self._open:
            self._open.remove(call)
            guess = self._habits.note_end(call.owner, call.model, now)
            if guess and model.process:
                self._guesses[call.owner] = guess, model.process

    def _shows_habit(self, call: Call) -> bool:
        """A resident model, such as an embedder that is asked before each chat, says nothing."""
        return call.route != LOAD and not self._models[call.model].configured.resident

    def drop_guesses(self) -> None:
        self._guesses.clear()

    # Swapping

    @property
    def due_at(self) -> float:
        """When `carry_on` has something to do, if the machine is idle then."""
        if self._made and not self._made.has_restored:
            return -math.inf
        return min((guess.due_at for guess, _ in self._guesses.values()), default=math.inf)

    async def carry_on(self) -> None:
        """Restore the conversation of a model that has loaded ahead, or take up the next guess."""
        made = self._made
        if made and not made.has_restored:
            made.has_restored = True
            process = self._turns.serving(made.guess.model)
            owner = made.guess.owner
            if (
                process
                and process.cache
                and process.cache.restore_last_conversation(owner) == owner
            ):
                process.use.owners.add(owner)
            return
        guess, answered = min(self._guesses.values(), key=lambda pair: pair[0].due_at)
        try:
            if self._turns.serving(guess.after) is answered:  # else it was unloaded, or has expired
                await self._swap(guess)
        finally:
            if self._stands(guess):
                del self._guesses[guess.owner]

    def _stands(self, guess: Guess) -> bool:
        """Whether neither its caller's next request nor an unload has come."""
        return guess.owner in self._guesses and self._guesses[guess.owner][0] is guess

    async def _swap(self, guess: Guess) -> None:
        name = guess.model
        if not (self._may_start(guess) and await self._assess(name)):
            return
        victims = self._victims(guess)
        if victims is None:
            return
        for victim in victims:
            if not await victim.history.cache.evaluator.save_all():
                return
        if not self._may_start(guess) or self._victims(guess) != victims:
            return

        names = [victim.model.id for victim in victims]
        until = self._must_go_by(name, names)
        made = self._made = _Swap(guess, names)
        self._services.events.publish("ahead", guess.owner, model=name, action="load")
        self._turns.dispatch(messages.MakeWayAsked(name, names))
        for victim in victims:
            await victim.life.gone.wait()
        if victims and self._made is made:  # the budget may go by what is free now
            await self._assess(name)
        if self._made is made and self._stands(guess):
            self._turns.dispatch(messages.PreloadAsked(name, until))

    def _may_start(self, guess: Guess) -> bool:
        config = self._services.config
        is_wanted = config.ahead_settings.swap and guess.model in config.models
        return is_wanted and self._stands(guess) and self._scheduler.may_start_ahead(guess.model)

    async def _assess(self, name: str) -> bool:
        """Tell the scheduler what the model needs. Returns False if its start would fail."""
        assessed = await self._models[name].assess(self._turns.running())
        if assessed is None or assessed.is_doomed:
            return False
        self._turns.dispatch(assessed)
        return True

    def _victims(self, guess: Guess) -> list[Process] | None:
        """The processes that would make way. None unless all may, and the swap could pay."""
        model = self._scheduler.models[guess.model]
        names = self._scheduler.would_evict(guess.model, model.spec.need)
        if names is None:
            return None
        of_use_at = self._clock.now() + (model.start_seconds or 0) + SHORTEST_PAUSE
        if self._must_go_by(guess.model, names) < of_use_at:
            return None
        processes = [self._turns.serving(name) for name in names]
        free = [process for process in processes if process and self._may_push_out(process, guess)]
        return free if len(free) == len(names) else None

    def _may_push_out(self, process: Process, guess: Guess) -> bool:
        name = process.model.id
        since = self._clock.now() - LATELY
        uses = self._used_at[name].items()
        is_anothers = any(owner != guess.owner and at > since for owner, at in uses)
        is_held = process.use.is_held or self._scheduler.turns[name].ttl is not None
        return process.cache is not None and not (is_anothers or is_held)

    def _must_go_by(self, name: str, victims: list[str]) -> float:
        """Neither the model nor the memory that it takes over may outstay a ttl."""
        own = self._expires_at.get(name, math.inf)
        return min([own, *map(self._scheduler.expires_at, victims)])
