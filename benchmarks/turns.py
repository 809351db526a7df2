"""The real scheduler on simulated traces at real sizes, to choose how long a turn is held.

usage: python -m benchmarks.turns
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from swapper.scheduling import messages
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.hold_turns import STRICT, HoldPolicy
from swapper.scheduling.scheduler import Scheduler

LOAD_SECONDS = (5, 15, 30, 60)
SEEDS = range(10)


@dataclass(frozen=True)
class Client:
    models: str  # asked in turn
    calls: int
    reply: float  # mean seconds
    pause: float


TRACES = {
    "two agents": [Client("a", 40, 4, 0.3), Client("b", 40, 4, 0.3)],
    "an agent and a chat": [Client("a", 80, 4, 0.3), Client("b", 6, 15, 60)],
    "architect and editor": [Client("ab", 20, 20, 0.1)],
}
POLICIES = {
    "strict": STRICT,
    **{
        f"{t:g}, {i:g}": HoldPolicy(t, i)
        for t, i in ((1, 0.1), (2, 0.02), (2, 0.1), (2, 0.3), (4, 0.1))
    },
    "greedy": HoldPolicy(1e9, 0.1),
}


class Simulation:
    def __init__(self, holding: HoldPolicy, load: float, seed: int) -> None:
        self.limits = Limits({"gpu": 1}, holding=holding)
        self.scheduler = Scheduler([Spec(name, {"gpu": 1}) for name in "ab"], self.limits)
        self.load, self.seed, self.now, self.loads = load, seed, 0.0, 0
        self.agenda: list[tuple[float, int, Callable[[], None]]] = []
        self.numbers, self.waits = itertools.count(), [0.0]
        self.on_admission: dict[int, Callable[[], None]] = {}

    def after(self, seconds: float, work: Callable[[], None]) -> None:
        heapq.heappush(self.agenda, (self.now + seconds, next(self.numbers), work))

    def tell_after(self, seconds: float, event: messages.Event) -> None:
        self.after(seconds, lambda: self.tell(event))

    def tell(self, event: messages.Event) -> None:
        for action in self.scheduler.handle(event, self.now):
            match action:
                case messages.Assess(name):
                    self.tell_after(0, messages.Assessed(name, {"gpu": 1}, self.limits.budget))
                case messages.Start(name):
                    self.loads += 1
                    self.tell_after(self.load, messages.Started(name))
                case messages.Stop(name):
                    self.tell_after(0.5, messages.Exited(name))
                case messages.Admit(request):
                    self.on_admission.pop(request)()
        if (due := self.scheduler.next_deadline()) < math.inf:
            self.tell_after(max(due - self.now, 0) + 1e-6, messages.TimePassed())

    def ask(self, client: Client, rng: random.Random, call: int = 0) -> None:
        request, asked_at = next(self.numbers), self.now

        def admitted() -> None:
            self.waits.append(self.now - asked_at)
            reply = rng.expovariate(1 / client.reply)
            self.tell_after(reply, messages.Left(request, answered=True))
            if call + 1 < client.calls:
                self.after(
                    reply + rng.expovariate(1 / client.pause),
                    lambda: self.ask(client, rng, call + 1),
                )

        self.on_admission[request] = admitted
        self.tell(messages.Arrived(request, client.models[call % len(client.models)]))

    def run(self, clients: list[Client]) -> "Simulation":
        for index, client in enumerate(clients):
            self.ask(client, random.Random(f"{self.seed} {index}"))
        while self.agenda:
            self.now, _, work = heapq.heappop(self.agenda)
            work()
        return self


def main() -> None:
    print("Each cell: loads; time to finish, against strict; longest wait, in loads.\n")
    print("| policy |", " | ".join(TRACES), "|\n|", " --- |" * (len(TRACES) + 1))
    cases = list(itertools.product(LOAD_SECONDS, SEEDS))
    for name, holding in POLICIES.items():
        cells = []
        for clients in TRACES.values():
            runs, strict = (
                [Simulation(h, *case).run(clients) for case in cases] for h in (holding, STRICT)
            )
            finish = fmean(run.now / base.now for run, base in zip(runs, strict, strict=True))
            wait = fmean(max(run.waits) / run.load for run in runs)
            cells.append(f"{fmean(run.loads for run in runs):.0f}; {finish:.2f}; {wait:.1f}")
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
