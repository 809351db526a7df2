"""Which model a caller asks for after it has paused, and how long a pause is. Pure."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

SHOWN_ENOUGH = 3  # times in a row
WELL_SHOWN = 5  # after which a habit outlasts one wrong guess
SHORTEST_PAUSE = 2.0  # seconds
CLEARLY_LONGER = 2.0  # times
RECENT_REPLIES = 8  # of a model, by which its callers' follow-ups are judged
MOST_CALLERS = 256


@dataclass(frozen=True)
class Guess:
    """A caller is likely to ask for this model next."""

    owner: str
    model: str
    after: str  # the model that has answered it last
    due_at: float  # when it has clearly paused, and is not about to follow up


@dataclass
class _Habit:
    model: str
    shown: int = 1


@dataclass
class _Caller:
    habits: dict[str, _Habit] = field(default_factory=dict)  # by the model that answered last
    open_requests: int = 0
    last_model: str | None = None
    replied_at: float = 0.0


class Habits:
    def __init__(self) -> None:
        self._callers: OrderedDict[str, _Caller] = OrderedDict()
        # For each model, the seconds in which its last replies were followed up; 0 if they weren't.
        self._follow_ups: dict[str, deque[float]] = {}

    def note_arrival(self, owner: str, model: str, now: float) -> None:
        caller = self._callers.pop(owner, None) or _Caller()
        self._callers[owner] = caller
        if len(self._callers) > MOST_CALLERS:
            self._callers.popitem(last=False)
        last = caller.last_model
        if last is not None and not caller.open_requests:
            gap = now - caller.replied_at
            has_paused = gap >= self._pause_after(last)
            habit = caller.habits.get(last)
            was_guessed = has_paused and habit is not None and habit.shown >= SHOWN_ENOUGH
            if has_paused:
                _note_choice(caller.habits, last, model)
            follow_ups = self._follow_ups.setdefault(last, deque(maxlen=RECENT_REPLIES))
            follow_ups.append(gap if model == last and not was_guessed else 0.0)
        caller.open_requests += 1

    def note_end(self, owner: str, model: str, now: float) -> Guess | None:
        """Returns what the caller will ask for next, if it has a habit."""
        caller = self._callers.get(owner)
        if caller is None:
            return None
        caller.open_requests = max(0, caller.open_requests - 1)
        caller.last_model = model
        caller.replied_at = now
        habit = caller.habits.get(model)
        if caller.open_requests or habit is None or habit.shown < SHOWN_ENOUGH:
            return None
        return Guess(owner, habit.model, model, now + self._pause_after(model))

    def note_wrong_guess(self, guess: Guess) -> None:
        """The model that made way was needed by another caller, which its habits don't show."""
        if caller := self._callers.get(guess.owner):
            _note_choice(caller.habits, guess.after, guess.after)

    def _pause_after(self, model: str) -> float:
        return max(SHORTEST_PAUSE, CLEARLY_LONGER * max(self._follow_ups.get(model, ()), default=0))


def _note_choice(habits: dict[str, _Habit], last: str, chosen: str) -> None:
    habit = habits.get(last)
    if habit and habit.model == chosen:
        habit.shown = min(habit.shown + 1, WELL_SHOWN)
    elif habit and habit.shown >= WELL_SHOWN:
        habit.shown = SHOWN_ENOUGH
    elif chosen == last:
        habits.pop(last, None)
    else:
        habits[last] = _Habit(chosen)
