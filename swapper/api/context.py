"""What every route needs to know about its request."""

from dataclasses import dataclass, field
from typing import Any

from starlette.requests import HTTPConnection

from swapper.api.relay.resumable import Streams
from swapper.cluster.node import Node
from swapper.cluster.overview import with_cluster
from swapper.config.types import Model
from swapper.errors import Refusal, quote
from swapper.runtime import Runtime
from swapper.service.metrics import Metrics
from swapper.service.names import Names
from swapper.service.pulls import Pulls
from swapper.service.reloading import Reloader
from swapper.telemetry.log import Log


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    names: Names
    reloader: Reloader
    log: Log
    metrics: Metrics
    pulls: Pulls
    node: Node | None = None
    streams: Streams = field(default_factory=Streams)
    reported: set[tuple[str, str]] = field(default_factory=set)  # models, and what they ignored

    def status(self) -> dict[str, Any]:
        own = self.runtime.view.status()
        return with_cluster(own, self.node) if self.node else own


def context_of(request: HTTPConnection) -> Context:
    context: Context = request.app.state.context
    return context


def runtime_of(request: HTTPConnection) -> Runtime:
    return context_of(request).runtime


async def find_model(request: HTTPConnection, name: str) -> Model:
    """One of this machine's own models, by id or alias."""
    context = context_of(request)
    if not context.runtime.config.find(name):
        await context.reloader.look_for_models()
    if model := context.runtime.config.find(name):
        return model
    if context.node and (elsewhere := context.node.model_named(name)):
        nodes = ", ".join(other.node for other in context.node.others(elsewhere))
        message = f"{quote(name)} is not on this node. Ask one of: {nodes}."
        raise Refusal("model_not_found", message)
    raise context.names.unknown(name)
