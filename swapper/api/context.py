"""What every route needs to know about its request."""

from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace
from starlette.requests import HTTPConnection

from swapper.api.guards.roles import caller_of
from swapper.api.relay.resumable import Streams
from swapper.cluster.node import Node
from swapper.cluster.overview import with_cluster
from swapper.config.types import Model
from swapper.errors import Refusal, quote
from swapper.runtime import Runtime
from swapper.service.callers import Caller, status_for_user
from swapper.service.guarded_source import GuardedSource
from swapper.service.log import Log
from swapper.service.metrics import Metrics
from swapper.service.names import Names
from swapper.service.pulls import Pulls
from swapper.service.reloading import Reloader
from swapper.service.usage.history import UsageHistory
from swapper.telemetry.events import Event
from swapper.telemetry.status import KeyStatus, Status


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    names: Names
    reloader: Reloader
    log: Log
    metrics: Metrics
    pulls: Pulls
    usage: UsageHistory
    node: Node | None
    streams: Streams
    started_at: int  # Unix time
    reported: set[tuple[str, str]] = field(default_factory=set)  # models, and what they ignored

    @classmethod
    def around(cls, runtime: Runtime, source: GuardedSource, log: Log) -> "Context":
        """Build the services that the routes use, around a running runtime."""
        log.follow(runtime)
        names = Names(runtime)
        reloader = Reloader(runtime, source, names)
        cluster = runtime.config.cluster
        context = cls(
            runtime=runtime,
            names=names,
            reloader=reloader,
            log=log,
            metrics=Metrics(runtime),
            pulls=Pulls(runtime, reloader),
            usage=UsageHistory(runtime, source.name, source.port),
            node=Node(runtime, cluster) if cluster else None,
            streams=Streams(runtime.clock),
            started_at=int(runtime.clock.wall()),
        )
        runtime.events.listen(context._forget_streams)
        runtime.jobs.keep_running("keeping the usage history", context.usage.run)
        return context

    def _forget_streams(self, event: Event) -> None:
        """Drop the resumable streams of conversations that another node has forgotten."""
        if event.kind == "forgetting":
            self.streams.forget(event.data["to_forget"])

    def status(self, caller: Caller) -> Status:
        """The status, with what the caller may see of it."""
        status = self.runtime.status(caller.only_owner)
        status = replace(
            status,
            models=[replace(m, speed=self.usage.speed_of(m.id)) for m in status.models],
            key=KeyStatus(name=caller.name or None, role=caller.role),
            pulls=self.pulls.describe(),
        )
        if self.node:
            status = with_cluster(status, self.node)
        if caller.is_admin:
            return status
        return status_for_user(status, partial(self.names.may_reach, caller))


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
    model = context.runtime.config.find(name)
    context.names.check(caller_of(request), model.id if model else name, is_id=True)
    if model:
        return model
    elsewhere = context.node.model_named(name) if context.node else None
    if context.node and elsewhere:
        nodes = ", ".join(other.node for other in context.node.others(elsewhere))
        message = f"{quote(name)} is not on this node. Ask one of: {nodes}."
        raise Refusal("model_not_found", message)
    raise context.names.unknown(name)


def permitted_name(request: HTTPConnection, asked: str | None) -> str:
    """The name after the default and the active profile, if the key may use it. Raises Refusal."""
    names = context_of(request).names
    config = runtime_of(request).config
    name = asked or config.default_model
    preferred = config.preferred_by_warm(names.pins.get(name) or name)
    if name and preferred != "":  # plain `warm` chooses among the key's own models
        is_listed = name in (caller_of(request).models or ())
        names.check(caller_of(request), preferred if preferred and not is_listed else name)
    return names.pinned(asked)


def count_in_query(request: HTTPConnection, name: str) -> int:
    """A whole number from the query, or 0 if it is absent. Raises Refusal."""
    text = request.query_params.get(name) or "0"
    if not (text.isdecimal() and len(text) < 16):
        raise Refusal("invalid_request", f"`{name}` must be a whole number from 0.")
    return int(text)
