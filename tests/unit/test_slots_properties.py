"""Promise 4 and the slot scheduler's invariants, under random traffic, hang-ups and failures."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from swapper.cache.conversations import Outcome
from swapper.cache.records import Offer, ToForget
from swapper.cache.slots import messages as m
from swapper.cache.slots.scheduler import POLL_PAUSES
from tests.support.slots import REPLY, Bench, opening

picks = st.integers(0, 1000)
servers = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 3),
        "snapshots": st.sampled_from([True, True, False]),
        "pool": st.sampled_from([None, 800]),
        "rewind_limit": st.sampled_from([None, None, 0]),
    }
)


class Checked(Bench):
    """Keeps its own books, and holds each action to them."""

    def __init__(self, **server):
        super().__init__(**server)
        self.waiting = {}  # requests by number
        self.generating = {}  # the slots of each request whose client has left
        self.owed = {}  # by request: the bytes that it must find in its slot
        self.forgotten = set()
        self.asked = 0  # saves and forgettings that have not been answered
        self.forgettings = 0  # of those
        self.keeps_everything = server["snapshots"]

    def offer(self):
        """The store withholds what is being forgotten, from the asking on."""
        return Offer(withheld=[lambda record: record.scope.owner == "bob"] * self.forgettings)

    def in_use(self):
        running = [slot.id for grant in self.grants.values() for slot in grant.held]
        return {*running, *(slot for slots in self.generating.values() for slot in slots)}

    def perform(self, action):
        if isinstance(action, m.Work):
            assert getattr(action, "slot", None) not in self.in_use(), "work on a slot in use"
        match action:
            case m.Granted(grant):
                self.check_grant(grant, self.waiting.pop(grant.request.number))
            case m.Save(slot, record):
                assert record.conversation not in self.forgotten
                assert self.cells[slot][0] == record.scope, "saved under another key"
            case m.Refused():
                raise action.error
            case m.Extend(slot):
                cells = self.cells[slot]
                assert not cells or cells[0] == self.working_for, "it extends another key's cache"
            case m.Answer(m.AheadAsked()):
                self.asked -= 1
            case m.Answer(asked, conversations):
                self.asked -= 1
                self.forgettings -= isinstance(asked, m.ForgetAsked)
                self.forgotten |= conversations
                for snapshot in list(self.files):
                    if snapshot.record.conversation in conversations:
                        del self.files[snapshot]
        return super().perform(action)

    def check_grant(self, grant, request):
        assert self.in_use().isdisjoint(slot.id for slot in grant.held), "a slot was given twice"
        assert self.work is None, "a cache may be half moved"
        cells = self.cells[grant.placement.slot.id]
        assert not (grant.use_cache and cells and cells[0] != request.scope), "another key's cache"
        rivals = [n for n, other in self.waiting.items() if other.asks.tag == request.asks.tag]
        assert request.number < min(rivals, default=float("inf")), "it went out of turn"
        if self.keeps_everything:
            assert self.reusable(grant) >= self.owed[request.number], "it is evaluated twice"


class World(RuleBasedStateMachine):
    @initialize(server=servers, has_ram=st.booleans())
    def begin(self, server, has_ram):
        self.bench = Checked(**server)
        self.bench.ram_limit = has_ram << 30
        self.texts, self.open = {}, {}  # each conversation so far; its open request
        self.polls = Counter()  # that found a request still running after its client had left
        self.has_tags = server["slots"] > 1
        tags = [frozenset("t" if slot == 1 else "") for slot in range(server["slots"])]
        self.bench.tell(m.Retagged(tags))

    def tell(self, event):
        self.bench.now += 0.01
        self.bench.tell(event)

    @rule(
        owner=st.sampled_from(["alice", "bob"]),
        topic=st.sampled_from("abc"),
        tagged=st.booleans(),
        choices=st.sampled_from([1, 1, 1, 2]),
    )
    def arrive(self, owner, topic, tagged, choices):
        if (owner, topic) in self.open.values():
            return
        before = self.texts.get((owner, topic), "")
        asks = {"tag": "t" if tagged else None, "choices": choices} if self.has_tags else {}
        event = self.bench.arrival(f"{before}?" if before else opening(topic), owner, **asks)
        number = event.request.number
        self.open[number], self.bench.waiting[number] = (owner, topic), event.request
        self.bench.owed[number] = len(before)
        self.tell(event)

    @precondition(lambda self: self.bench.waiting)
    @rule(pick=picks)
    def give_up(self, pick):
        number = list(self.bench.waiting)[pick % len(self.bench.waiting)]
        del self.bench.waiting[number], self.open[number]
        self.tell(m.Left(number, Outcome()))

    @precondition(lambda self: self.bench.grants)
    @rule(pick=picks, end=st.sampled_from(["answered"] * 4 + ["abandoned", "refused", "broken"]))
    def end(self, pick=0, end="answered"):
        bench = self.bench
        grant = list(bench.grants.values())[pick % len(bench.grants)]
        number, conversation = grant.request.number, self.open.pop(grant.request.number)
        if end == "abandoned":
            bench.generating[number] = [slot.id for slot in grant.held]
        if end == "broken":
            bench.keeps_everything = False
        elif end != "refused":
            self.texts[conversation] = (grant.request.asks.prompt.text[1:] + REPLY).decode()
        self.tell(bench.departure(number, end))

    @precondition(lambda self: self.bench.work)
    @rule()
    def finish_work(self):
        self.bench.finish()

    @precondition(lambda self: self.bench.work)
    @rule(pick=picks)
    def fail_work(self, pick):
        self.bench.keeps_everything &= pick % 4 > 0
        self.bench.finish(fails=pick % 4 == 0)

    @precondition(lambda self: self.bench.polls)
    @rule(has_stopped=st.booleans())
    def answer_poll(self, has_stopped=True):
        number = self.bench.polls.pop(0)
        if has_stopped:
            del self.bench.generating[number]
        self.polls[number] += not has_stopped
        self.bench.keeps_everything &= self.polls[number] < len(POLL_PAUSES)  # nobody waits longer
        self.tell(m.Polled(number, self.bench.in_use()))

    @rule(pick=picks, size=st.sampled_from([60, 1000]), steps=st.integers(1, 4))
    def read(self, pick, size, steps):
        """All replies end, and steps are taken ahead. The last is left under way."""
        self.settle()
        bench = self.bench
        records = [slot.record for slot in bench.scheduler.slots if slot.record]
        for _ in range(steps if records else 0):
            self.settle()
            bench.asked += 1
            self.tell(bench.step_ahead(records[pick % len(records)], size))

    @rule(is_draining=st.booleans())
    def drain(self, is_draining):
        self.tell(m.DrainChanged(is_draining))

    @rule(what=st.sampled_from(["save", "save", "forget"]))
    def ask_for(self, what):
        self.bench.asked += 1
        self.bench.forgettings += what == "forget"
        self.bench.keeps_everything &= what == "save"
        forgetting = ToForget(lambda owner: owner == "bob", None)
        self.tell(m.SaveAsked() if what == "save" else m.ForgetAsked(forgetting))

    def teardown(self):
        self.settle()

    def settle(self):
        """With no more arrivals or failures, everyone who still waits is served."""
        while bench := getattr(self, "bench", None):
            if bench.work:
                self.finish_work()
            elif bench.grants:
                self.end()
            elif bench.polls:
                self.answer_poll()
            else:
                assert (bench.waiting, bench.asked) == ({}, 0), "they would wait for ever"
                return


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=max(120, settings().max_examples // 2), stateful_step_count=80
)
