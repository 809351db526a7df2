"""A request in a cluster: it goes to the best node, and to another if that one fails it unbegun."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from swapper.api.context import context_of, token_of
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.exchange import Cut, Exchange, Outbound, Target
from swapper.api.relay.relay import Relay
from swapper.cache.conversations import Outcome
from swapper.cluster import node_auth, transfer
from swapper.cluster.routing import RoutingRequest
from swapper.config.types import Model
from swapper.errors import Refusal, shutting_down, unknown
from swapper.runtime.calls import Call
from swapper.runtime.core import Runtime

if TYPE_CHECKING:
    from swapper.cluster.node import Node

CONNECT_TIMEOUT = 2


class ClusterRelay(Relay):
    def __init__(
        self,
        runtime: Runtime,
        node: "Node",
        call: Call,
        outbound: Outbound,
        name: str,
        make_local: Callable[[], Outbound],
        *,
        was_forwarded: bool,
    ) -> None:
        """`outbound` is the request as the client sent it: each node applies its own filters."""
        super().__init__(runtime, call, outbound, runtime.config.models.get(call.model) or Model())
        self._node, self._name, self._make_local = node, name, make_local
        self._sent, self._was_forwarded = outbound, was_forwarded
        self.keeps_alive = not was_forwarded  # the entry node does, so it can try elsewhere
        call.node = None if was_forwarded else ""

    async def _answer(self, down: Downstream) -> None:
        node, call = self._node, self._call
        ask = node.routing_request(call)
        if self._was_forwarded:
            return await self._answer_here(ask, down)
        tried: list[str] = []
        failure = None
        while chosen := node.choose(call.model, ask, tried):
            tried.append(chosen)
            try:
                here = chosen == node.name
                return await (self._answer_here(ask, down) if here else self._forward(chosen, down))
            except Refusal as refusal:
                if down.relaying or refusal.code not in (
                    "shutting_down",
                    "node_failed",
                    "model_not_found",
                ):
                    raise
                failure, call.node, call.error = refusal, "", None
        raise failure or self._nowhere(ask)

    def _is_resumable(self) -> bool | None:
        """This node keeps the stream, as it is here that the client will ask again."""
        return True if self._call.node is not None else super()._is_resumable()

    def _nowhere(self, ask: RoutingRequest) -> Refusal:
        offers = [other.offer for other in self._node.others(self._call.model)]
        if self._call.model in self._runtime.config.models:
            offers.append(self._node.reporter.offer(self._call.model))
        tags = sorted({tag for offer in offers for tag in offer.slots if tag})
        return unknown("tag", ask.tag, tags) if ask.tag and ask.tag not in tags else shutting_down()

    async def _answer_here(self, ask: RoutingRequest, down: Downstream) -> None:
        call, began = self._call, time.monotonic()
        call.node, call.phase, self._outbound = None, "slot", self._make_local()
        call.waits_for = "its cache to come from another node"
        self._node.membership.report_soon()
        await self._node.bring_cache(call.model, ask)
        call.waits_for, call.restore_seconds = "", time.monotonic() - began
        await super()._answer(down)

    def _granted(self) -> None:
        self._node.membership.report_soon()

    async def _forward(self, name: str, down: Downstream) -> None:
        node, call, sent = self._node, self._call, self._sent
        member = node.members[name]
        given = node_auth.NodeToken(name, sent.path, call.owner, self._name)
        own = {node_auth.HEADER: node.auth.header(given)}
        target = Target(
            member.state.url, {}, CONNECT_TIMEOUT, headers=own, receipt=node.auth.receipt(given)
        )
        call.node, call.phase, call.granted_at, call.alone = name, "running", time.monotonic(), True
        exchange = Exchange(replace(sent, chat=None), target, call, Outcome(), down, lambda: ())
        cause = "it stopped answering"
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                await node.wait_until_lost(member)
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            try:
                await exchange.run()
                cause = ""
            except (Cut, Refusal) as error:
                cause = str(error)
            tasks.cancel_scope.cancel()
        call.usage, call.alone = None, False  # the node that did the work counts it
        if not cause:
            return await exchange.finish()
        member.failed_at = time.monotonic()
        raise Refusal("node_failed", f'Node "{name}" failed this request: {cause}.')


async def _wanted(request: Request) -> tuple["Node", transfer.Wanted]:
    node = context_of(request).node
    if node is None or token_of(request) is None:
        raise Refusal("not_a_node", "Only the nodes of this cluster may use this route.")
    return node, msgspec.json.decode(await request.body(), type=transfer.Wanted)


async def give_snapshot(request: Request) -> Response:
    node, wanted = await _wanted(request)
    snapshot = await transfer.find(context_of(request).runtime, wanted, node.reporter.hashes_of)
    return StreamingResponse(transfer.send(snapshot)) if snapshot else Response(status_code=204)


async def take_over(request: Request) -> Response:
    node, wanted = await _wanted(request)
    return Response(status_code=200 if await node.fetch(wanted) else 204)


routes = [
    Route("/api/cluster/snapshot", give_snapshot, methods=["POST"]),
    Route("/api/cluster/handover", take_over, methods=["POST"]),
]
