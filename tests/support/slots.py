"""A slot scheduler with a make-believe server and store, in which a byte is a token."""

import itertools
from pathlib import Path

from msgspec.structs import replace

from swapper.cache.conversations import Conversation, Outcome, Usage
from swapper.cache.prompts import read_prompt, shared_length
from swapper.cache.records import Offer, PrefixIndex, Scope, Snapshot
from swapper.cache.slots import messages as m
from swapper.cache.slots.ahead import Forecast
from swapper.cache.slots.scheduler import SlotScheduler
from swapper.cache.slots.state import SlotRequest
from swapper.cache.slots.stock import Stock
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import Capabilities

REPLY = b" reply"


def opening(topic):
    """Long enough for what extends it to count as its next turn."""
    return topic * 300


class Bench:
    """Actions come back as short words. `cells` and `files` are what is really there."""

    def __init__(self, slots=1, *, snapshots=True, pool=None, **limits):
        self.limits = Capabilities(slots, pool or 10_000, pool, **limits)
        self.stats = CacheStats()
        self.scheduler = SlotScheduler(self.limits, self.stats)
        self.cells = dict.fromkeys(range(slots))  # a scope and a text, or None
        self.files = {}  # likewise, by snapshot
        self.now, self.numbers = 100.0, itertools.count(1)
        self.work, self.polls, self.grants = None, [], {}
        self.has_snapshots = snapshots
        self.is_writable = True
        self.ram_limit = 0
        self.working_for = None  # the scope of the last step ahead

    def offer(self):
        return Offer()

    def stock(self):
        if not self.has_snapshots:
            return None
        by_scope = {}
        for snapshot in self.files:
            by_scope.setdefault(snapshot.record.scope, PrefixIndex()).add(snapshot)
        return Stock(True, self.is_writable, self.ram_limit, by_scope, self.offer())

    def meet_rival(self):
        """From now on another model could need its place, and there is RAM to save to."""
        self.ram_limit = 1 << 30
        self.tell(m.RivalsChanged(has_rival=True))

    def tell(self, event):
        """Leaves any work unfinished."""
        actions = self.scheduler.handle(event, self.now, self.stock())
        return list(filter(None, map(self.perform, actions)))

    def perform(self, action):
        name = type(action).__name__.lower()
        match action:
            case m.Granted(grant):
                self.grants[grant.request.number] = grant
                return f"{grant.request.number} in {grant.placement.slot.id}: {grant.cache}"
            case m.Work():
                assert self.work is None, "two pieces of work at once"
                self.work = action
                return f"{name} {getattr(action, 'slot', '')}".strip()
            case m.Poll(number):
                self.polls.append(number)
        return None if isinstance(action, m.Touch) else name

    def finish(self, *, fails=False):
        work, self.work = self.work, None
        return self.tell(m.Finished(is_done=False) if fails else self.do(work) or m.Finished())

    def do(self, work):
        match work:
            case m.Count(asks):
                return m.Finished(count=len(asks.prompt.text))
            case m.Tokenize(request):
                return m.Finished(tokens=list(request["text"]), count=len(request["text"]))
            case m.Save(slot, record):
                count = len(self.cells[slot][1]) if self.cells[slot] else 0
                if count:
                    snapshot = Snapshot(replace(record, tokens=count), "", Path(), count, 0)
                    self.files[snapshot] = self.cells[slot]
                return m.Finished(count=count, is_stored=count > 0)
            case m.Restore(slot, snapshot):
                self.cells[slot] = self.files[snapshot]
            case m.Rewind(slot, tokens):
                self.cells[slot] = self.cells[slot] and (self.cells[slot][0], bytes(tokens))
            case m.Extend(slot, tokens):
                self.cells[slot] = self.working_for, bytes(tokens)
            case m.Erase(slot) | m.Reset(slot):
                self.cells[slot] = None
        return None

    def settle(self, event):
        """With all the work that follows from it."""
        said = self.tell(event)
        while self.work:
            said += self.finish()
        return said

    def arrival(self, text, owner="", lora=(), alone=False, **asks):
        prompt = read_prompt("completion", {"prompt": text}.get)
        conversation = Conversation(prompt, {"text": prompt.text}, **{"max_tokens": 9, **asks})
        number = next(self.numbers)
        request = SlotRequest(number, conversation, Scope(owner, lora), f"id{number}", alone)
        return m.Arrived(request)

    def step_ahead(self, record, size):
        """The event for a template that lays the last hundred bytes out in another way."""
        fork = len(record.text) - 100
        self.working_for = record.scope
        forecast = Forecast(
            scope=record.scope,
            conversation=record.conversation,
            text=record.text,
            allowed=frozenset(self.cells),
            tokens=list(record.text[:fork] + b"~" * 100),
            fork=fork,
            fork_place=fork,
            lacks_reasoning=False,
        )
        return m.AheadAsked(forecast, size)

    def ask(self, text, **asks):
        return self.settle(self.arrival(text, **asks))

    def reusable(self, grant):
        cells = self.cells[grant.placement.slot.id]
        text = grant.request.asks.prompt.text
        return shared_length(cells[1], text) if cells and grant.use_cache else 0

    def departure(self, number, end="answered"):
        grant = self.grants.pop(number)
        text, reused = grant.request.asks.prompt.text, self.reusable(grant)
        if end in ("unsent", "refused"):
            return m.Left(number, Outcome(end))
        for slot in grant.held:
            self.cells[slot.id] = grant.request.scope, text + REPLY
        usage = Usage(reused, len(text) - reused, len(REPLY)) if end == "answered" else None
        return m.Left(number, Outcome(end, REPLY, usage))

    def done(self, number, end="answered"):
        return self.settle(self.departure(number, end))

    def run(self, text, **asks):
        """One whole request."""
        said = self.ask(text, **asks)
        return said + self.done(max(self.grants))
