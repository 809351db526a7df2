"""The promises of docs/guarantees.md, checked from outside: by what clients and servers see."""

import contextlib
import math
import os
from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.llama import answer_to, prompt_of, shared_start, tokens_of
from tests.simulation.machine import MachineWatcher

TIME_TO_NOTICE = 60  # seconds within which swapper has seen that a server has crashed or frozen
TIME_TO_STOP = 3  # with a load before it, which a client that has left may have caused
SAME_MOMENT = 0.01  # requests that arrive within this many seconds have no order


class Broken(AssertionError):
    """Its text begins with the name of the promise."""


@dataclass(frozen=True)
class Limits:
    """What the config asks for."""

    sizes: dict  # by model
    ttls: dict
    budget: int
    disk: int
    pools: dict = field(default_factory=dict)
    capacities: dict = field(default_factory=dict)  # by model


@dataclass
class Conversation:
    user: str
    model: str
    messages: list
    cached: "Cached | None" = None


@dataclass(frozen=True)
class Cached:
    """What a conversation's last whole turn has left in a slot."""

    tokens: bytes
    weights: str
    asked_at: float


@dataclass
class Request:
    number: int
    conversation: Conversation
    body: dict
    asked_at: float
    leaves_at: float | None
    weights: set  # that its model has had in the config since it was asked
    server: object = None  # the last that has begun it
    passed_by: dict = field(default_factory=dict)  # the servers that went first, by their model

    @property
    def model(self):
        return self.conversation.model


def bytes_in(folder):
    total = 0
    for entry in os.scandir(folder):
        total += bytes_in(entry) if entry.is_dir() else entry.stat().st_size
    return total


class Promises(MachineWatcher):
    """It is told of every step, and keeps the first promise that one of them has broken."""

    def __init__(self, clock, limits, ram_folder):
        self.broken = None
        self.trace = []
        self.counts = Counter()
        self.runtime = None  # while swapper runs
        self._clock = clock
        self._limits = limits
        self._ram_folder = ram_folder
        self._processes = {}
        self._requests = {}
        self._harmed_at = {}  # by model: its last crash or freeze
        self._changed_at = {}  # by model: when its snapshots last became useless
        self._wanted_at = {}  # by model: when a request for it was last open
        self._dismissed_at = {}  # by server: the first unload or reload that has been meant for it
        self._upset_at = 0  # the last crash, freeze or command of any kind
        self._refusing_until = {"paused": 0, "shutting_down": 0}

    def expect(self, is_kept, promise, what):
        if not is_kept and self.broken is None:
            self.broken = Broken(f"{promise}: {what}")
            self.trace.append(f"{self._clock.now():10.3f} BROKEN {self.broken}")

    def step(self, what):
        """Note what has happened, and check what must hold at all times."""
        if self.broken is None:
            self.trace.append(f"{self._clock.now():10.3f} {what}")
            self._check_budget()
            self._check_waits()
            self._check_ttls()
            self._check_frozen()

    def _check_budget(self):
        names = [process.server.name for process in self._processes.values()]
        in_ram = bytes_in(self._ram_folder)
        held = sum(self._limits.sizes[name] for name in names) + in_ram
        self.expect(
            held <= self._limits.budget, "The budget holds", f"{names} and {in_ram} bytes run"
        )
        self.expect(len(names) == len(set(names)), "The budget holds", f"{names} run")
        for pool, size in self._limits.pools.items():
            taken = sum(self._limits.capacities[name].get(pool, 0) for name in names)
            self.expect(taken <= size, "The pools hold", f"{names} run")

    def _check_ttls(self):
        now = self._clock.now()
        for request in self._requests.values():
            self._wanted_at[request.model] = now
        for process in self._processes.values():
            server = process.server
            if server.name in self._limits.ttls and server.is_loaded and not server.is_frozen:
                idle = now - self._wanted_at[server.name]
                is_in_time = idle < self._limits.ttls[server.name] + TIME_TO_STOP
                self.expect(is_in_time, "A ttl holds", f"{server.name} is idle for {idle:.0f} s")

    def _check_frozen(self):
        for process in self._processes.values():
            name = process.server.name
            is_overdue = process.server.is_frozen and not self._was_harmed(name, self._clock.now())
            self.expect(not is_overdue, "Nobody starves", f"{name} is frozen, and still there")

    def check_disk(self, folder):
        """One snapshot may pass the cap for a moment."""
        size = bytes_in(folder)
        self.expect(size < self._limits.disk * 1.2, "Disk use has a cap", f"{size} bytes")

    def _check_waits(self):
        if self.runtime:
            view = self.runtime.view
            waiting = (call for call in view.calls if not call.is_running)
            unexplained = [call for call in waiting if not view.waiting_reason(call)]
            self.expect(not unexplained, "Every wait has a reason", unexplained)

    def hear(self, event):
        """One of swapper's own events."""
        facts = event.data
        self.expect(event.kind != "fault", "swapper has no fault", facts)
        if event.kind == "snapshot" and facts["action"] == "restored":
            self.counts[f"restores from {facts['tier']}"] += 1
        if event.kind == "ahead":
            self.counts[f"ahead: {facts['action']}"] += 1
        if event.kind == "request" and facts["cache"] == "miss":
            self.expect(facts["reason"], "Every miss has a reason", facts)

    # What the world does

    def upset(self, what):
        """`what` is its kind, and then its model if it is meant for only one."""
        kind, _, model = what.partition(" ")
        self.counts[kind] += 1
        self._upset_at = self._clock.now()
        if kind in ("unload", "reload"):
            self._dismiss(model)
        self.step(what)

    def _dismiss(self, model):
        for process in self._processes.values():
            if model in ("", process.server.name):
                self._dismissed_at.setdefault(process.server, self._clock.now())

    def harm(self, what, model):
        self._harmed_at[model] = self._clock.now()
        self.upset(f"{what} {model}")

    def lose_caches(self, model):
        self._changed_at[model] = self._clock.now()

    def change_weights(self, model, weights):
        self.lose_caches(model)
        for request in self._requests.values():
            if request.model == model:
                request.weights.add(weights)

    @contextlib.contextmanager
    def refusing(self, code):
        """Meanwhile swapper may turn requests away with this code."""
        self._refusing_until[code] = float("inf")
        yield
        self._refusing_until[code] = self._upset_at = self._clock.now()

    def expect_nothing_left(self, when):
        self.expect(not self._processes, "Nothing is left behind", f"a process runs {when}")
        in_ram = bytes_in(self._ram_folder)
        self.expect(not in_ram, "Nothing is left behind", f"{in_ram} bytes are in RAM {when}")

    def _was_harmed(self, model, since):
        return self._harmed_at.get(model, -TIME_TO_NOTICE) > since - TIME_TO_NOTICE

    # What the machine sees

    def spawned(self, process):
        name = process.server.name
        self._processes[process.pid] = process
        self.counts["loads"] += 1
        self.step(f"{name} starts")
        for request in self._requests.values():
            if request.model == name:
                request.passed_by.clear()

    def signalled(self, process):
        server = process.server
        self.step(f"{server.name} is told to stop")
        cut = [body["label"] for link, body in server.chats.items() if not link.has_left]
        self.expect(server.is_frozen or not cut, "Nothing is cut", f"{server.name} works on {cut}")

    def exited(self, process):
        del self._processes[process.pid]
        self._dismissed_at.pop(process.server, None)
        self.step(f"{process.server.name} exits")

    def saved(self, server):
        self.counts["saves"] += 1
        self.step(f"{server.name} saves a slot")

    def lacks(self, path):
        self.expect(False, "The stand-in has what swapper uses", path)

    def began(self, server, body, reused):
        number = body["label"]
        self.step(f"{server.name} begins {number} with {len(reused.tokens)} tokens")
        is_own = not reused.tokens or reused.user == body["user"]
        self.expect(is_own, "Keys share nothing", f"{number} got a cache of {reused.user}")
        request = self._requests.get(number)
        if request is None:  # its client has left
            return
        request.server = server
        self._check_dismissal(request, server)
        self._check_turns(server)
        self._check_order(request, server)

    def _check_dismissal(self, request, server):
        """A server that was unloaded or changed serves only those who had asked by then."""
        dismissed_at = self._dismissed_at.get(server, math.inf)
        is_in_time = request.asked_at <= dismissed_at + SAME_MOMENT
        what = f"{server.name} is outdated, and still begins {request.number}"
        self.expect(is_in_time, "A command works", what)

    def _check_turns(self, server):
        """Each other model gets at most one turn before a waiting request's."""
        running = {process.server.name for process in self._processes.values()}
        for request in self._still_waiting():
            if request.model not in running and server.started_at > request.asked_at:
                earlier = request.passed_by.setdefault(server.name, server)
                what = f"{server.name} has a second turn before {request.number}"
                self.expect(earlier is server, "Nobody starves", what)

    def _check_order(self, request, server):
        earlier = [
            other.number
            for other in self._still_waiting()
            if (other.model, other.body["user"]) == (request.model, request.body["user"])
            if other.asked_at < request.asked_at - SAME_MOMENT
        ]
        is_in_order = len(earlier) < len(server.slots)  # those may be getting their caches
        self.expect(is_in_order, "First in, first out", f"{request.number} passed {earlier}")

    def _still_waiting(self):
        """The requests that no server has begun, and whose place in line nothing has upset."""
        now = self._clock.now()
        for request in self._requests.values():
            is_calm = request.asked_at > self._upset_at + SAME_MOMENT
            is_calm = is_calm and not self._was_harmed(request.model, request.asked_at)
            if is_calm and request.server is None and (request.leaves_at or now + 1) > now:
                yield request

    # What the clients see

    def asked(self, request):
        self._requests[request.number] = request
        self.counts["requests"] += 1
        self.step(f"{request.number} of {request.conversation.user} asks {request.model}")

    def ended(self, request, reply):
        """Returns the reply's text, if it is whole."""
        del self._requests[request.number]
        self._wanted_at[request.model] = self._clock.now()
        outcome = (reply.error_code() or "whole") if reply.has_ended else "left"
        self.counts[outcome] += 1
        self.step(f"{request.number} ends: {outcome}")
        if outcome == "whole":
            self._check_answer(request, reply)
            return reply.text()
        request.conversation.cached = None if request.server else request.conversation.cached
        if outcome == "left":
            is_explained = request.leaves_at is not None
        elif outcome in self._refusing_until:
            is_explained = self._refusing_until[outcome] >= request.asked_at and not request.server
            is_explained |= self._was_harmed(request.model, request.asked_at)
        else:
            is_explained = self._was_harmed(request.model, request.asked_at)
        self.expect(is_explained, "Nothing is cut", f"{request.number} got {reply.body[-300:]}")
        return None

    def _check_answer(self, request, reply):
        conversation = request.conversation
        number = request.number
        weights = request.server.weights
        messages = request.body["messages"]
        prompt = tokens_of(prompt_of(messages, thinks=request.server.thinks))
        right = answer_to(prompt, weights, request.body["max_tokens"])
        self.expect(reply.text() == right, "The answer is right", f"{number} got {reply.text()!r}")
        self.expect(weights in request.weights, "The answer is right", f"{weights} ran {number}")

        reused = reply.timings()["cache_n"]
        if self._must_be_cached(conversation, weights):
            self.counts["turns whose cache had to come back"] += 1
            held = shared_start(conversation.cached.tokens, prompt)
            what = f"{number} reused {reused} of {held}"
            self.expect(reused >= held, "Nothing is evaluated twice", what)
        conversation.cached = Cached(prompt + right[:-1].encode(), weights, request.asked_at)

    def _must_be_cached(self, conversation, weights):
        cached = conversation.cached
        if cached is None or cached.weights != weights:
            return False
        is_unchanged = self._changed_at.get(conversation.model, 0) < cached.asked_at
        return is_unchanged and not self._was_harmed(conversation.model, cached.asked_at)
