"""Promises 1 to 3 under random arrivals, cancellations, crashes, failed loads and unloads."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Group, Limits, Spec
from swapper.scheduling.scheduler import Scheduler

NAMES = "abcde"
GROUPS = [None, Group("one"), Group("together", swap=False, exclusive=False)]
picks = st.integers(0, 1000)


@st.composite
def set_ups(draw):
    grouped = draw(st.booleans())
    specs = [
        Spec(
            name,
            need=draw(st.sampled_from([None, *({"gpu": size} for size in (2, 3, 4, 6, 9, 11))])),
            resident=name == "e" and draw(st.booleans()),
            address=None if name == "e" else draw(st.sampled_from([None, None, "port"])),
            group=draw(st.sampled_from(GROUPS)) if grouped else None,
            priority=draw(st.sampled_from([0, 0, 5])),
            ttl=draw(st.sampled_from([0, 3])),
        )
        for name in NAMES
    ]
    matrix = st.lists(st.frozensets(st.sampled_from(NAMES)), min_size=1, max_size=3)
    return specs, Limits({"gpu": 10}, None if grouped else draw(st.none() | matrix))


class World(RuleBasedStateMachine):
    """Plays the runtime, and keeps its own books from the scheduler's actions alone."""

    @initialize(set_up=set_ups())
    def begin(self, set_up):
        specs, self.limits = set_up
        self.specs = {spec.id: spec for spec in specs}
        self.scheduler = Scheduler(specs, self.limits)
        self.now, self.numbers = 1.0, itertools.count()
        self.assessing = []
        self.processes = {}  # model: loading, ready, stopping or dead
        self.waiting, self.running = {}, {}  # request: model
        self.turns_ahead = {}  # waiting model: turns that others have begun since

    def tell(self, event):
        self.now += 0.01
        for action in self.scheduler.handle(event, self.now):
            self.perform(action)
        for name in set(self.turns_ahead) - set(self.waiting.values()):
            del self.turns_ahead[name]
        for name in set(self.waiting.values()) - set(self.processes):
            self.turns_ahead.setdefault(name, Counter(self.processes.keys()))

    def perform(self, action):
        name = action.model
        match action:
            case m.Assess():
                self.assessing.append(name)
            case m.Start():
                assert name not in self.processes
                assert name in self.waiting.values(), "a load that nobody waits for"
                self.check_fairness(name)
                self.processes[name] = "loading"
            case m.Stop():
                assert name not in self.running.values(), "a reply was cut"
                assert self.processes[name] in ("loading", "ready")
                self.processes[name] = "stopping"
            case m.Admit(request):
                assert self.processes[name] == "ready"
                assert request == min(r for r, model in self.waiting.items() if model == name)
                self.running[request] = self.waiting.pop(request)
            case m.Reject(request):
                del self.waiting[request]

    def check_fairness(self, name):
        self.turns_ahead.pop(name, None)
        mine = self.scheduler.waits[name].since
        for other, turns in self.turns_ahead.items():
            wait = self.scheduler.waits.get(other)
            if wait and wait.since < mine and self.compete(name, other):
                turns[name] += 1
                assert turns[name] <= 1, f"{name} had a second turn before {other}"

    def compete(self, a, b):
        total = sum(spec.need["gpu"] for spec in self.specs.values() if spec.need)
        return total > 10 and not (self.specs[a].resident or self.specs[b].resident)

    def having(self, *phases):
        return sorted(name for name, phase in self.processes.items() if phase in phases)

    @rule(name=st.sampled_from(NAMES))
    def arrive(self, name):
        request = next(self.numbers)
        self.waiting[request] = name
        self.tell(m.Arrived(request, name))

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def give_up(self, pick):
        request = list(self.waiting)[pick % len(self.waiting)]
        del self.waiting[request]
        self.tell(m.Left(request))

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def answer(self, pick=0):
        request = list(self.running)[pick % len(self.running)]
        del self.running[request]
        self.tell(m.Left(request, answered=True))

    @precondition(lambda self: self.assessing)
    @rule()
    def assess(self):
        name = self.assessing.pop(0)
        self.tell(m.Assessed(name, self.specs[name].need, self.limits.budget))

    @precondition(lambda self: self.having("loading"))
    @rule(pick=picks)
    def finish_loading(self, pick=0):
        name = self.having("loading")[pick % len(self.having("loading"))]
        self.processes[name] = "ready"
        self.tell(m.Started(name))

    @precondition(lambda self: self.having("loading", "ready"))
    @rule(pick=picks)
    def crash_or_fail_to_load(self, pick):
        alive = self.having("loading", "ready")
        name = alive[pick % len(alive)]
        self.processes[name] = "dead"
        self.tell(m.Broke(name))
        for request in [r for r, model in self.running.items() if model == name]:
            del self.running[request]
            self.tell(m.Left(request))

    @precondition(lambda self: self.having("stopping", "dead"))
    @rule(pick=picks)
    def exit(self, pick=0):
        ending = self.having("stopping", "dead")
        name = ending[pick % len(ending)]
        self.tell(m.Exited(name, failed=self.processes.pop(name) == "dead"))

    @rule(name=st.sampled_from(NAMES))
    def unload(self, name):
        self.tell(m.UnloadAsked(name, "asked"))

    @rule(seconds=st.sampled_from([0.1, 5]))
    def pass_time(self, seconds):
        self.now += seconds
        self.tell(m.TimePassed())

    @invariant()
    def the_budget_and_the_limits_hold(self):
        alive = [self.specs[name] for name in self.processes]
        assert sum(spec.need["gpu"] for spec in alive if spec.need) <= 10
        assert sum(spec.address is not None for spec in alive) <= 1
        others = [spec for spec in alive if not spec.resident]
        assert len(others) <= 1 or all(spec.need for spec in others)
        assert sum(spec.group == GROUPS[1] for spec in others) <= 1
        if self.limits.combinations and len(others) > 1:
            assert any({spec.id for spec in others} <= c for c in self.limits.combinations)

    def teardown(self):
        """With no more arrivals or faults, everyone who still waits is served."""
        for _ in range(1000 * hasattr(self, "scheduler")):
            if self.assessing:
                self.assess()
            elif self.running:
                self.answer()
            elif self.having("loading"):
                self.finish_loading()
            elif self.having("stopping", "dead"):
                self.exit()
            elif self.waiting:
                deadline = self.scheduler.next_deadline()
                assert deadline < float("inf"), f"{self.waiting} would wait for ever"
                self.pass_time(max(0, deadline - self.now))
            else:
                return
        assert not getattr(self, "waiting", None)


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=max(300, settings().max_examples // 2), stateful_step_count=60
)
