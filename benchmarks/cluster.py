"""The real routing function over simulated nodes: reuse, balance and NATS traffic.

usage: python -m benchmarks.cluster [NODES [CONVERSATIONS]]

Each node has one loaded model with 4 slots. Doors know only each node's last report.
"""

import heapq
import random
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from statistics import fmean, quantiles

from swapper.cache.model_cache import RECENT_SNAPSHOTS
from swapper.cluster import routing, state
from swapper.cluster.membership import PAUSE_PER_NODE
from swapper.cluster.routing import BYTES_OF_TEXT_PER_TOKEN, Candidate, RoutingRequest
from swapper.cluster.state import HEARTBEAT, NodeState, Offer

SLOTS, TURNS, UTILISATION = 4, 4, 0.7
OPENING, GROWTH = 14_000, 1_400  # bytes of prompt
REPLY, PAUSE, SECONDS_PER_TOKEN, BYTES_PER_TOKEN = 8.0, 30.0, 0.002, 50_000
MARKS_EACH = 6  # of which a simulated request can match one


@dataclass
class Machine:
    name: str
    free_at: list[float] = field(default_factory=lambda: [0.0] * SLOTS)
    ends: list[float] = field(default_factory=list)
    caches: OrderedDict[int, int] = field(default_factory=OrderedDict)  # conversation: turn
    served: int = 0
    offer: Offer = field(default_factory=Offer)
    reported_at: float = -HEARTBEAT
    has_news: bool = True

    def report(self, now: float) -> None:
        self.ends = [end for end in self.ends if end > now]
        hashes = frozenset(hash_of(c, turn) for c, turn in self.caches.items())
        speeds = {
            "reply_seconds": REPLY,
            "seconds_per_token": SECONDS_PER_TOKEN,
            "bytes_per_token": BYTES_PER_TOKEN,
        }
        self.offer = Offer(
            state="ready", slots={"": SLOTS}, open={"": len(self.ends)}, hashes=hashes, **speeds
        )
        self.reported_at, self.has_news = now, False


def hash_of(conversation: int, turn: int) -> int:
    return 1 << 47 | conversation * TURNS + turn


def length(turn: int) -> int:
    return OPENING + GROWTH * turn


def main(count: int = 100, conversations: int = 10_000) -> None:
    rng, pause = random.Random(1), PAUSE_PER_NODE * count
    machines = {f"n{number}": Machine(f"n{number}") for number in range(count)}
    ideal = length(TURNS - 1) / BYTES_OF_TEXT_PER_TOKEN
    span = (
        conversations * (TURNS * REPLY + ideal * SECONDS_PER_TOKEN) / (count * SLOTS * UTILISATION)
    )
    agenda = sorted(
        (rng.uniform(0, span), conversation, 0) for conversation in range(conversations)
    )
    sent: dict[tuple[int, str], float] = {}  # when each entry node last sent to each node
    evaluated, fetches, changes, waits = 0.0, 0, 0, []
    while agenda:
        now, conversation, turn = heapq.heappop(agenda)
        for machine in machines.values():
            has_ended = machine.ends and min(machine.ends) <= now
            if (machine.has_news or has_ended) and now - machine.reported_at >= pause:
                machine.report(now)
                changes += 1
        entry = rng.randrange(count)
        candidates = [
            Candidate(name, m.offer, int(sent.get((entry, name), -1) > m.reported_at))
            for name, m in machines.items()
        ]
        hashes = [
            (length(earlier), hash_of(conversation, earlier)) for earlier in reversed(range(turn))
        ]
        ask = RoutingRequest(length(turn), hashes, key=conversation)
        chosen = machines[routing.choose(ask, candidates) or ""]
        sent[entry, chosen.name] = now

        cached, seconds = chosen.caches.pop(conversation, None), 0.0
        if holder := routing.source(
            ask, chosen.offer, [c for c in candidates if c.node != chosen.name]
        ):
            cached, fetches = machines[holder].caches.get(conversation, cached), fetches + 1
            seconds = (
                length(turn) / BYTES_OF_TEXT_PER_TOKEN * BYTES_PER_TOKEN / routing.NETWORK_RATE
            )
        tokens = (
            length(turn) - (0 if cached is None else length(cached))
        ) / BYTES_OF_TEXT_PER_TOKEN
        start = max(now + seconds, heapq.heappop(chosen.free_at))
        end = start + tokens * SECONDS_PER_TOKEN + rng.expovariate(1 / REPLY)
        heapq.heappush(chosen.free_at, end)
        chosen.ends.append(end)
        chosen.caches[conversation], chosen.served, chosen.has_news = turn, chosen.served + 1, True
        if len(chosen.caches) > RECENT_SNAPSHOTS:
            chosen.caches.popitem(last=False)
        evaluated += tokens
        waits.append(start - now)
        if turn + 1 < TURNS:
            heapq.heappush(agenda, (end + rng.expovariate(1 / PAUSE), conversation, turn + 1))

    served = [machine.served for machine in machines.values()]
    held = int(fmean(len(machine.caches) for machine in machines.values())) * MARKS_EACH
    full = Offer(hashes=frozenset(rng.getrandbits(48) for _ in range(held)))
    size = len(state.encode(NodeState("name", "http://10.0.0.1:8080", models={"model": full})))
    rate = min(
        1 / pause, max(1 / HEARTBEAT, changes / count / now)
    )  # reports a second from each node
    print(f"{count} nodes, {conversations} conversations of {TURNS} turns, {UTILISATION:.0%} busy")
    print(f"tokens evaluated: {evaluated / conversations / ideal:.3f} of the least possible")
    print(f"later turns that moved and fetched: {fetches / conversations / (TURNS - 1):.1%}")
    print(
        f"requests a node: {min(served) / fmean(served):.2f} to "
        f"{max(served) / fmean(served):.2f} of the mean"
    )
    print(
        f"wait, with any fetch: mean {fmean(waits):.2f} s, "
        f"99th percentile {quantiles(waits, n=100)[-1]:.1f} s"
    )
    print(
        f"a report: {size / 1000:.1f} kB; NATS sends {rate * size * count**2 / 1e6:.1f} MB/s in all"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
