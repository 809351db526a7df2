"""Callers take turns: the real scheduler, with make-believe models on a clock of its own."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from swapper.scheduling import messages as m
from swapper.scheduling.callers import Caller, Lane, Priority, Ticket
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.hold_turns import ABOVE_ALL_WAITERS, STRICT, HoldPolicy
from swapper.scheduling.line import MOST_PASSED
from swapper.scheduling.scheduler import Scheduler

JOB, CHAT = Caller("job"), Caller("chat")
STOP = 0.5  # seconds


@dataclass
class Request:
    caller: Caller
    model: str
    seconds: float
    asked_at: float
    began_at: float = math.inf

    @property
    def waited(self):
        return self.began_at - self.asked_at


class Machine:
    def __init__(self, loads=None, *, slots=2, sizes=None, budget=1, holding=None, costs=None):
        self.loads = loads or {"a": 10, "b": 10}
        self.slots = slots
        specs = [
            Spec(name, {"gpu": (sizes or {}).get(name, 1)}, evict_cost=(costs or {}).get(name, 1))
            for name in self.loads
        ]
        self.limits = Limits({"gpu": budget}, holding=holding or HoldPolicy())
        self.scheduler = Scheduler(specs, self.limits)
        self.now = 1.0
        self.requests = []  # by number
        self.begun = []
        self.started = []
        self._agenda = []
        self._order = itertools.count()
        self._alarm = math.inf

    def at(self, time, work):
        heapq.heappush(self._agenda, (time, next(self._order), work))

    def ask(self, caller, model="a", *, at=1, seconds=1, times=1, lane=Lane()):  # noqa: B008
        """Returns the last of the requests."""
        for _ in range(times):
            request = Request(caller, model, seconds, at)
            self.at(at, lambda request=request: self._arrive(request, lane))
        return request

    def _arrive(self, request, lane):
        self.requests.append(request)
        self._tell(m.Arrived(len(self.requests) - 1, request.model, Ticket(request.caller, lane)))

    def _tell_in(self, seconds, event):
        self.at(self.now + seconds, lambda: self._tell(event))

    def _tell(self, event):
        for action in self.scheduler.handle(event, self.now):
            match action:
                case m.Assess(name):
                    need = self.scheduler.models[name].spec.need
                    self._tell_in(0, m.Assessed(name, need, self.limits.budget))
                case m.Start(name):
                    self.started.append(name)
                    self._tell_in(self.loads[name], m.Started(name, slots=self.slots))
                case m.Stop(name):
                    assert not self.running(name), "a reply was cut"
                    self._tell_in(STOP, m.Exited(name))
                case m.Admit(number):
                    request = self.requests[number]
                    request.began_at = self.now
                    self.begun.append(request)
                    self._tell_in(request.seconds, m.Left(number, answered=True))
        due = self.scheduler.next_deadline()
        if due not in (math.inf, self._alarm):
            self._alarm = due
            self._tell_in(max(due - self.now, 0) + 1e-6, m.TimePassed())

    def running(self, name):
        return [r for r in self.begun if r.model == name and r.began_at + r.seconds > self.now]

    def run(self):
        while self._agenda:
            self.now, _, work = heapq.heappop(self._agenda)
            work()
        assert len(self.begun) == len(self.requests), "a request was never answered"
        assert not (self.scheduler.callers or self.scheduler.tickets)

    def begun_before(self, request):
        """Those that began while it waited."""
        earlier = self.begun[: [*map(id, self.begun)].index(id(request))]
        return [other for other in earlier if other.began_at > request.asked_at]


@pytest.mark.parametrize("slots", [1, 4])
def test_a_chat_gets_the_next_free_slot_each_time(slots):
    machine = Machine(slots=slots)
    machine.ask(JOB, times=400)
    chats = [machine.ask(CHAT, at=at, seconds=20) for at in (15.5, 38.5, 62.5)]
    machine.run()
    assert [machine.begun_before(chat) for chat in chats] == [[], [], []]


@pytest.mark.parametrize("slots", [1, 4])
def test_two_backlogs_share_the_time_whatever_their_sizes(slots):
    machine = Machine(slots=slots)
    machine.ask(JOB, seconds=10, times=100)
    machine.ask(CHAT, seconds=1, times=1000)
    machine.run()
    early = [request for request in machine.begun if request.began_at < 200]
    job, chat = (sum(r.seconds for r in early if r.caller == caller) for caller in (JOB, CHAT))
    assert job == pytest.approx(chat, abs=10 * slots)


def test_a_higher_priority_goes_first_and_a_lower_one_gets_a_steady_share():
    machine = Machine(slots=1)
    machine.ask(Caller("job", Priority.LOW), times=20)
    machine.ask(Caller("job", Priority.HIGH), times=20)
    machine.run()
    order = "".join(request.caller.priority.name[0] for request in machine.begun)
    assert order.startswith(("H" * MOST_PASSED + "L") * 5)


def test_each_priority_gets_less_than_the_one_above():
    machine = Machine(slots=1)
    for priority in Priority:
        machine.ask(Caller("job", priority), times=100)
    machine.run()
    shares = Counter(request.caller.priority for request in machine.begun[:105])
    assert shares == {Priority.HIGH: 80, Priority.NORMAL: 20, Priority.LOW: 5}


def test_one_lanes_backlog_holds_up_no_other():
    machine = Machine()
    machine.ask(JOB, seconds=50, times=9, lane=Lane("batch"))
    others = [machine.ask(JOB, at=20, lane=lane) for lane in (Lane(), Lane(slot=1), None)]
    machine.run()
    assert [request.waited for request in others] == [0, 0, 0]


@pytest.mark.parametrize(("holding", "held"), [(HoldPolicy(), 20), (STRICT, 0)])
def test_a_chat_on_another_model_waits_for_a_held_turn_and_no_backlog(holding, held):
    machine = Machine(holding=holding)
    machine.ask(JOB, times=400)
    chat = machine.ask(CHAT, "b", at=11.5)
    machine.run()
    assert held + 10 <= chat.waited + 0.5 <= held + 1 + STOP + 10.01
    assert machine.started == ["a", "b", "a"]


def test_one_callers_burst_costs_two_loads():
    machine = Machine()
    for model in "ab" * 200:
        machine.ask(JOB, model)
    machine.run()
    assert machine.started == ["a", "b"]


def test_a_callers_own_swap_keeps_nobody_else_behind_its_backlog():
    machine = Machine()
    machine.ask(JOB, times=1000)
    machine.ask(JOB, "b", at=12)
    chat = machine.ask(CHAT, at=60)
    machine.run()
    assert chat.waited < 2 * (1 + STOP + 10) + 1


@pytest.mark.parametrize("holding", [HoldPolicy(), STRICT])
@pytest.mark.parametrize("priority", Priority)
def test_between_two_backlogs_swaps_take_a_tenth_of_the_time_at_most(holding, priority):
    machine = Machine({"a": 10, "b": 4}, holding=holding)
    machine.ask(JOB, times=3000)
    machine.ask(Caller("other", priority), "b", times=3000)
    machine.run()
    last = min(max(r.began_at for r in machine.begun if r.model == name) for name in "ab")
    both = [request.model for request in machine.begun if request.began_at <= last]
    turns = [name for name, _ in itertools.groupby(both)][1:]
    assert len(turns) > 8
    assert sum(machine.loads[name] + STOP for name in turns) <= 0.1 * last


def test_a_chat_ends_the_long_turn_between_two_backlogs():
    machine = Machine()
    machine.ask(JOB, times=1000)
    machine.ask(Caller("other"), "b", times=1000)
    chat = machine.ask(CHAT, "b", at=40)
    machine.run()
    assert chat.waited <= 1 + STOP + 10


def test_the_model_of_a_higher_priority_is_next():
    machine = Machine({"a": 10, "b": 10, "c": 10})
    machine.ask(JOB, seconds=60)
    machine.ask(JOB, "b", at=20)
    machine.ask(Caller("chat", Priority.HIGH), "c", at=21)
    machine.run()
    assert machine.started == ["a", "c", "b"]


def searching(rounds, loads, **config):
    machine = Machine(loads, budget=2, **config)
    for step, name in enumerate(rounds):
        machine.ask(CHAT, name, at=1 + 30 * step)
    machine.run()
    return machine.started


def test_the_dear_model_stays_in_a_search_loop_and_leaves_once_it_is_unused():
    loads = {"chat": 4, "embed": 0.3, "rank": 0.35}
    assert searching(["chat", "embed", "rank"] * 5, loads).count("chat") == 1
    assert len(searching(["chat", *["embed", "rank"] * 40], loads)) < 16


def test_among_similar_costs_the_least_recently_used_leaves():
    assert searching("abca", {"a": 4.4, "b": 4, "c": 4}) == [*"abca"]
    assert searching("abaca", {"a": 4, "b": 4.4, "c": 4}) == [*"abc"]


def test_configured_evict_costs_come_first():
    assert searching("abca", {"a": 0.3, "b": 9, "c": 1}, costs={"a": 2}) == [*"abc"]


@pytest.mark.parametrize("seed", range(25))
def test_each_wait_is_bounded_and_each_callers_order_is_kept(seed):
    """The bound has no term for anybody's backlog, and the backlogs would outlast it."""
    rng = random.Random(seed)
    loads = {name: rng.uniform(0.2, 1) for name in "abc"[: rng.randint(1, 3)]}
    slots = rng.randint(1, 3)
    machine = Machine(loads, slots=slots, holding=rng.choice([HoldPolicy(), STRICT]))
    callers = [Caller(str(n), rng.choice(list(Priority))) for n in range(rng.randint(2, 5))]
    longest = 1.0
    for number, caller in enumerate(callers):
        model = rng.choice(list(loads))
        for _ in range(600 if number == 0 or rng.random() < 0.3 else 0):
            machine.ask(caller, model, seconds=rng.uniform(0.5, longest))
        for _ in range(5):
            seconds = rng.uniform(0.01, longest)
            machine.ask(caller, rng.choice(list(loads)), at=rng.uniform(1, 100), seconds=seconds)
    machine.run()

    swap = max(loads.values()) + STOP
    others_turns = (len(loads) - 1) * ((ABOVE_ALL_WAITERS + 1) * swap + longest) + swap + longest
    for caller, model in itertools.product(callers, loads):
        own = [r for r in machine.requests if (r.caller, r.model) == (caller, model)]
        assert own == [r for r in machine.begun if (r.caller, r.model) == (caller, model)]
        served = [r for r in machine.begun if r.model == model]
        place = {id(request): at for at, request in enumerate(served)}
        for before, request in itertools.pairwise([None, *own]):
            first_since = max(request.asked_at, before.began_at if before else 0)
            start = place[id(before)] + 1 if before else 0
            passed = [r for r in served[start : place[id(request)]] if r.began_at > first_since]
            assert len(passed) <= (MOST_PASSED + 1) ** 2 * slots * len(callers)
            moves = [first_since, *(r.began_at for r in passed), request.began_at]
            if request.asked_at > 1 and len(own) < 10:  # it isn't behind a backlog of its own
                assert max(b - a for a, b in itertools.pairwise(moves)) <= others_turns
