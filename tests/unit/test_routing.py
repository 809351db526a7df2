import time
from collections import Counter
from types import SimpleNamespace

import pytest

from swapper.cache.prompts import read_prompt
from swapper.cluster.node import Node
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.cluster.routing import Candidate, RoutingRequest, choose, source
from swapper.cluster.state import Member, NodeState, Offer
from swapper.config.sections import Cluster
from swapper.runtime.calls import Call, Progress
from swapper.system.clock import Clock
from swapper.telemetry.events import Events
from tests.support.servers import assistant, system, user
from tests.support.texts import prose

LONG = RoutingRequest(length=35_000, hashes=[(34_000, 7)])  # 20 s to evaluate
HELD = frozenset({7})


def node(name, state="ready", busy=0, sent=0, doubtful=False, leaving=False, **offer):
    offer = Offer(
        **{
            "state": state,
            "slots": {"": 2},
            "open": {"": busy},
            "load_seconds": 10,
            "reply_seconds": 5,
            **offer,
        }
    )
    return Candidate(name, offer, sent, doubtful, leaving)


CASES = {  # in each, "yes" is the node to choose
    "loaded before cold": (RoutingRequest(), [node("no", "stopped"), node("yes", busy=1)]),
    "a long queue is worth a load": (
        RoutingRequest(),
        [node("no", busy=9), node("yes", "stopped")],
    ),
    "no eviction": (
        RoutingRequest(),
        [node("no", "stopped", eviction_seconds=10), node("yes", "stopped")],
    ),
    "requests sent since its report count": (
        RoutingRequest(),
        [node("no", sent=4), node("yes", busy=1)],
    ),
    "where the cache is": (LONG, [node("no"), node("yes", busy=1, hashes=HELD)]),
    "a fetch beats a queue": (LONG, [node("no", busy=4, hashes=HELD), node("yes")]),
    "but not to other weights": (
        LONG,
        [node("yes", busy=4, hashes=HELD, identity="x"), node("no", identity="y")],
    ),
    "a session's own slot": (
        RoutingRequest(session=7),
        [node("no"), node("yes", busy=1, hashes=HELD)],
    ),
    "only slots with the tag": (
        RoutingRequest(tag="t"),
        [node("no"), node("yes", "stopped", slots={"t": 1})],
    ),
    "a silent node comes last": (
        LONG,
        [node("no", doubtful=True, hashes=HELD), node("yes", "stopped")],
    ),
    "but it is better than none": (
        RoutingRequest(),
        [node("no", leaving=True), node("yes", doubtful=True)],
    ),
    "where it fits": (RoutingRequest(), [node("no", "stopped", fits=False), node("yes", busy=50)]),
}


@pytest.mark.parametrize(("ask", "candidates"), CASES.values(), ids=CASES)
def test_choose(ask, candidates):
    for key in range(10):
        assert choose(RoutingRequest(**vars(ask) | {"key": key}), candidates) == "yes"


def test_entry_nodes_with_the_same_stale_state_spread_their_requests():
    nodes = [node(f"n{number}") for number in range(4)]
    assert max(Counter(choose(RoutingRequest(key=key), nodes) for key in range(400)).values()) < 130


def test_a_large_snapshot_is_fetched_only_if_that_beats_evaluating():
    holder = node("holder", hashes=HELD, bytes_per_token=250_000)  # 2.4 GB, so 24 s
    assert source(LONG, Offer(seconds_per_token=0.02), [holder]) == "holder"
    assert source(LONG, Offer(seconds_per_token=0.001), [holder]) is None
    assert source(LONG, Offer(seconds_per_token=0.02, hashes=HELD), [holder]) is None


def test_hashes_find_the_last_turn_and_a_shared_system_prompt_for_one_key_only():
    def text(*messages):
        return read_prompt("chat", {"messages": [system(prose(1, 300)), *messages]}.get).text

    hasher, first = PrefixHasher("secret"), text(user(prose(2, 400)))
    offered = hasher.offered("alice", first, None)

    def held(owner, prompt):
        return next(
            (length for length, hashed in hasher.asked(owner, prompt) if hashed in offered), 0
        )

    assert held("alice", text(user(prose(2, 400)), assistant("Yes."), user("And?"))) == len(first)
    assert 300 < held("alice", text(user("Something else."))) < 330
    assert held("bob", first) == 0


@pytest.mark.parametrize(("reported", "unreported"), [({}, 1), ({"batch": 1}, 1), ({"": 1}, 0)])
def test_a_forwarded_request_counts_until_a_report_includes_it(reported, unreported):
    calls = [Call(name, "/", Clock(), progress=Progress(node="far")) for name in "ab"]
    settings = Cluster(name="entry", nats="nats://127.0.0.1", advertise="", secret="x" * 16)
    view, sessions = SimpleNamespace(calls=calls), SimpleNamespace(withhold=lambda covers: None)
    entry = Node(
        SimpleNamespace(
            view=view, sessions=sessions, clock=Clock(), events=Events(Clock()), boot=""
        ),
        settings,
    )
    state = NodeState("far", "", models={"a": Offer(open=reported)})
    entry.membership.members["far"] = Member(state, time.perf_counter(), sent={})
    assert [other.sent for other in entry.others("a")] == [unreported]
