"""The cluster, added to this node's status."""

from typing import Any

import msgspec

from swapper.cluster.node import Node
from swapper.cluster.state import NodeState, Offer
from swapper.config.types import Config, Model
from swapper.memory.needs import Need
from swapper.runtime import describe_stopped

Json = dict[str, Any]
# A later release may have more states, which count as `stopped`.
_WARMTH = {"failed": 0, "stopped": 1, "stopping": 2, "starting": 3, "draining": 4, "ready": 5}


def remote_models(node: Node) -> dict[str, Offer]:
    """Each model of the other nodes, as it is where it is nearest to answering."""
    offers = [pair for member in node.members.values() for pair in member.state.models.items()]
    return dict(sorted(offers, key=lambda pair: _WARMTH.get(pair[1].state, _WARMTH["stopped"])))


def with_cluster(status: Json, node: Node) -> Json:
    states = [(node.reporter.state(), "up")]
    for _, member in sorted(node.members.items()):
        states.append((member.state, "silent" if node.membership.is_silent(member) else "up"))
    models = {model["id"]: model for model in status["models"]}
    for name, offer in sorted(remote_models(node).items()):
        models.setdefault(name, _elsewhere(name, offer))
    for name, model in models.items():
        model["nodes"] = {s.name: s.models[name].state for s, _ in states if name in s.models}
    nodes, is_connected = [_describe(*pair) for pair in states], node.membership.is_connected
    return status | {"models": [*models.values()], "nodes": nodes, "nats_connected": is_connected}


def _elsewhere(name: str, offer: Offer) -> Json:
    blank = msgspec.to_builtins(
        describe_stopped(Model(id=name, aliases=offer.aliases), Config(), Need())
    )
    snapshots = {"enabled": True, "reason": ""}
    said = {"state": offer.state, "context": offer.context, "kind": offer.kind}
    return dict(blank) | said | {"local": False, "snapshots": snapshots}


def _describe(state: NodeState, condition: str) -> Json:
    return {
        "name": state.name,
        "url": state.url,
        "state": "leaving" if state.leaving else condition,
        "memory": msgspec.to_builtins(state.memory),
        "models": [
            {"id": id, "state": offer.state, "queued": offer.queued, "in_flight": offer.in_flight}
            for id, offer in state.models.items()
        ],
    }
