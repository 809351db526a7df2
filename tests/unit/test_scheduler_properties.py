"""Promises 1 to 3 under random arrivals, crashes, reloads, growth, parking, pauses and more."""

import itertools
from collections import Counter
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Group, Limits, Spec
from swapper.scheduling.scheduler import Scheduler

NAMES, PARKERS = "abcde", "abe"
GROUPS = [None, Group("one"), Group("together", swap=False, exclusive=False)]
POOLS = {"left": 4, "right": 6}
picks = st.integers(0, 1000)
few_names = st.frozensets(st.sampled_from(NAMES), max_size=2)


@st.composite
def set_ups(draw):
    grouped = draw(st.booleans())
    pools = {} if grouped else draw(st.sampled_from([{}, POOLS]))
    amounts = st.dictionaries(st.sampled_from(list(POOLS)), st.integers(1, 4))
    specs = [
        Spec(
            name,
            need=draw(st.sampled_from([None, *({"gpu": size} for size in (2, 3, 4, 6, 9, 11))])),
            resident=name == "e" and draw(st.booleans()),
            address=None if name == "e" else draw(st.sampled_from([None, None, "port"])),
            group=draw(st.sampled_from(GROUPS)) if grouped else None,
            priority=draw(st.sampled_from([0, 0, 5])),
            ttl=draw(st.sampled_from([0, 3])),
            capacities=draw(amounts) if pools else {},
            evict_cost=draw(st.integers(0, 2)) if pools else 1,
        )
        for name in NAMES
    ]
    matrix = st.lists(st.frozensets(st.sampled_from(NAMES)), min_size=1, max_size=3)
    combinations = None if grouped or pools else draw(st.none() | matrix)
    if pools and draw(st.booleans()):  # the pools alone decide
        specs = [replace(spec, need={"gpu": 1}) for spec in specs]
    return specs, Limits({"gpu": 10}, combinations, pools=pools)


def fit_into(pool, specs):
    return sum(spec.capacities.get(pool, 0) for spec in specs) <= POOLS[pool]


class World(RuleBasedStateMachine):
    """Plays the runtime, and keeps its own books from the scheduler's actions alone."""

    @initialize(set_up=set_ups())
    def begin(self, set_up):
        specs, self.limits = set_up
        self.specs = {spec.id: spec for spec in specs}
        self.scheduler = Scheduler(specs, self.limits)
        self.now, self.numbers = 1.0, itertools.count()
        self.assessing = []
        self.processes = {}  # model: loading, ready, parking, parked, stopping or dead
        self.waiting, self.running = {}, {}  # request: model
        self.turns_ahead = {}  # waiting model: turns that others have begun since
        self.started_as = {}  # model: its spec then, with what it has grown to
        self.outdated, self.removed, self.is_closing = set(), set(), False
        self.is_paused, self.preloading = False, None

    def tell(self, event):
        self.now += 0.01
        for action in self.scheduler.handle(event, self.now):
            self.perform(action)
        assert not (self.is_closing and self.waiting), "a request waits through a shutdown"
        assert not (self.is_paused and self.waiting), "a request waits through a pause"
        assert self.removed.isdisjoint(self.waiting.values())
        for name in set(self.turns_ahead) - set(self.waiting.values()):
            del self.turns_ahead[name]
        awake = set(self.processes) - set(self.having("parked"))
        for name in set(self.waiting.values()) - awake:
            self.turns_ahead.setdefault(name, Counter(awake))

    def perform(self, action):
        name = action.model
        match action:
            case m.Assess():
                self.assessing.append(name)
            case m.Start() | m.Wake():
                self.start(name, is_parked=isinstance(action, m.Wake))
            case m.Park():
                assert name not in self.running.values(), "a reply was cut"
                assert self.processes[name] == "ready" and name in PARKERS
                self.processes[name] = "parking"
            case m.Stop():
                assert name not in self.running.values(), "a reply was cut"
                assert self.processes[name] in ("loading", "ready", "parked")
                self.processes[name] = "stopping"
            case m.Admit(request):
                assert self.processes[name] == "ready"
                assert name not in self.outdated, "a request went to a replaced command"
                assert request == min(r for r, model in self.waiting.items() if model == name)
                self.running[request] = self.waiting.pop(request)
            case m.Reject(request):
                del self.waiting[request]

    def start(self, name, is_parked):
        assert self.processes.pop(name, None) == ("parked" if is_parked else None)
        assert not (self.is_closing or self.is_paused or name in self.removed)
        spec = self.specs[name]
        if is_parked:
            assert name not in self.outdated
            spec = replace(spec, address=self.started_as[name].address)
        if name == self.preloading:
            assert not self.waiting, "a preload went ahead of a request"
        else:
            assert name in self.waiting.values(), "a load that nobody waits for"
            self.check_fairness(name)
        self.check_room(spec)
        self.processes[name], self.started_as[name] = "loading", spec
        self.outdated.discard(name)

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
        shared = self.specs[a].capacities.keys() & self.specs[b].capacities
        is_tight = total > 10 or any(not fit_into(pool, self.specs.values()) for pool in shared)
        return is_tight and not (self.specs[a].resident or self.specs[b].resident)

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
        self.tell(m.Started(name, parked_need={} if name in PARKERS else None))

    @precondition(lambda self: self.having("parking"))
    @rule(size=st.sampled_from([0, 1, 2]))
    def finish_parking(self, size=1):
        name = self.having("parking")[0]
        self.processes[name] = "parked"
        self.started_as[name] = self.started_as[name].parked({"gpu": size})
        self.tell(m.Parked(name, {"gpu": size}, self.limits.budget))

    @rule(name=st.sampled_from(NAMES))
    def preload(self, name):
        self.preloading = None if self.waiting else name
        self.tell(m.PreloadAsked(name))
        self.preloading = None

    @rule(pick=picks)
    def pause_or_resume(self, pick):
        self.is_paused = pick % 4 == 3
        self.tell(m.Paused() if self.is_paused else m.Resumed())

    @precondition(lambda self: self.having("loading", "ready"))
    @rule(pick=picks)
    def crash_or_fail_to_load(self, pick):
        alive = self.having("loading", "ready", "parking", "parked")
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

    @precondition(lambda self: self.having("ready"))
    @rule(pick=picks, size=st.sampled_from([2, 5, 8]))
    def measure(self, pick, size):
        name = self.having("ready")[pick % len(self.having("ready"))]
        self.started_as[name] = replace(self.started_as[name], need={"gpu": size})
        self.tell(m.Measured(name, {"gpu": size}, self.limits.budget))

    @rule(set_up=set_ups(), changed=few_names, removed=few_names, pick=picks)
    def reconfigure(self, set_up, changed, removed, pick):
        if pick % 3:  # else little would ever get to run
            return
        specs, self.limits = set_up
        self.specs |= {spec.id: spec for spec in specs if spec.id not in removed}
        self.outdated, self.removed = self.outdated | changed | removed, removed
        for name, old in self.started_as.items():  # a process keeps its memory and its port
            new = replace(self.specs[name], need=old.need, address=old.address)
            self.started_as[name] = new.parked(old.need) if old.is_parked else new
        kept = [spec for spec in specs if spec.id not in removed]
        self.tell(m.Reconfigured(kept, self.limits, changed | removed))

    @rule(pick=picks)
    def shut_down(self, pick):
        if pick % 8 == 7:
            self.is_closing = True
            self.tell(m.ShutdownBegan())

    def check_room(self, new):
        """By the config and the figures of this moment, which running models may have outgrown."""
        alive = [self.started_as[name] for name in self.processes]
        assert not new.need or sum(spec.need["gpu"] for spec in [new, *alive] if spec.need) <= 10
        assert all(fit_into(pool, [new, *alive]) for pool in new.capacities)
        assert new.address is None or all(spec.address is None for spec in alive)
        others = [spec for spec in alive if not (spec.resident or spec.is_parked)]
        if others and not new.resident:
            assert all(spec.need for spec in [new, *others])
            assert new.group != GROUPS[1] or all(spec.group != new.group for spec in others)
            names = {spec.id for spec in [new, *others]}
            assert any(names <= allowed for allowed in self.limits.combinations or [names])

    def check_the_end(self):
        assert not (self.is_closing and self.processes), "a model outlives a shutdown"
        assert not (self.is_paused and self.processes), "a model outlives a pause"
        assert self.outdated.isdisjoint(self.processes), "a replaced command runs on"
        idle = [self.started_as[name] for name in self.processes]
        assert all(fit_into(pool, idle) for pool in POOLS), "idle models stay over a pool"
        sized = [spec for name in self.processes if (spec := self.started_as[name]).need]
        if len(sized) > 1 and not all(spec.resident for spec in sized):
            assert sum(spec.need["gpu"] for spec in sized) <= 10, "idle models stay over the budget"

    def teardown(self):
        """With no more arrivals or faults, everyone who still waits is served."""
        for _ in range(1000 * hasattr(self, "scheduler")):
            if self.assessing:
                self.assess()
            elif self.running:
                self.answer()
            elif self.having("loading"):
                self.finish_loading()
            elif self.having("parking"):
                self.finish_parking()
            elif self.having("stopping", "dead"):
                self.exit()
            elif self.waiting:
                deadline = self.scheduler.next_deadline()
                assert deadline < float("inf"), f"{self.waiting} would wait for ever"
                self.pass_time(max(0, deadline - self.now))
            else:
                self.check_the_end()
                return
        assert not getattr(self, "waiting", None)


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=max(150, settings().max_examples // 2), stateful_step_count=60
)
