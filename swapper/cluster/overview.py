"""The cluster, added to this node's status."""

from typing import cast

from msgspec.structs import replace

from swapper.cluster.node import Node
from swapper.cluster.state import NodeState, Offer
from swapper.telemetry.status import ModelOnNode, ModelStatus, NodeStatus, State, Status

# From the coldest. A later release may have more states, which count as `stopped`.
_STATES = ("failed", "stopped", "parked", "stopping", "starting", "draining", "ready")
_WARMTH = {state: warmth for warmth, state in enumerate(_STATES)}


def remote_models(node: Node) -> dict[str, Offer]:
    """Each model of the other nodes, as it is where it is nearest to answering."""
    offers = [pair for member in node.members.values() for pair in member.state.models.items()]
    return dict(sorted(offers, key=lambda pair: _WARMTH.get(pair[1].state, _WARMTH["stopped"])))


def with_cluster(status: Status, node: Node) -> Status:
    states = [node.reporter.state()]
    nodes = [_describe_node(states[0], is_silent=False)]
    for _, member in sorted(node.members.items()):
        states.append(member.state)
        nodes.append(_describe_node(member.state, is_silent=node.membership.is_silent(member)))
    models = {model.id: model for model in status.models}
    for name, offer in sorted(remote_models(node).items()):
        models.setdefault(name, _describe_remote_model(name, offer))
    return replace(
        status,
        models=[_with_nodes(model, states) for model in models.values()],
        nodes=nodes,
        nats_connected=node.membership.is_connected,
    )


def _with_nodes(model: ModelStatus, states: list[NodeState]) -> ModelStatus:
    holders = [state for state in states if model.id in state.models]
    return replace(model, nodes={state.name: state.models[model.id].state for state in holders})


def _describe_remote_model(name: str, offer: Offer) -> ModelStatus:
    return ModelStatus(
        id=name,
        local=False,
        aliases=list(offer.aliases),
        state=cast(State, offer.state),
        context=offer.context,
        kind=offer.kind,
    )


def _describe_node(state: NodeState, *, is_silent: bool) -> NodeStatus:
    models = [
        ModelOnNode(id=name, state=offer.state, queued=offer.queued, in_flight=offer.in_flight)
        for name, offer in state.models.items()
    ]
    node = NodeStatus(
        name=state.name, url=state.url, state="up", memory=state.memory, models=models
    )
    if state.leaving:
        return replace(node, state="leaving")
    if is_silent:
        return replace(node, state="silent")
    return node
