"""A request in a cluster: it goes to the best node, and to another if that one fails it unbegun.

It is forwarded once at most, and the node that gets it applies its own filters and budget.
"""

from functools import partial
from typing import NamedTuple

import anyio
from starlette.types import Send

from swapper.api.guards.access import RawHeaders
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.exchange import WORTH_ANOTHER_NODE, Exchange, ReplyFailed
from swapper.api.relay.outbound import Outbound, Target
from swapper.api.relay.relay import Relay
from swapper.api.relay.resumable import Stream, Streams
from swapper.cluster.node import Node
from swapper.cluster.routing import RoutingRequest
from swapper.config.sections import Role
from swapper.errors import Refusal, shutting_down, unknown
from swapper.runtime import Call
from swapper.service.callers import Caller

CONNECT_TIMEOUT = 2
CONVERSATION = b"x-swapper-conversation"  # between nodes: the id by which a stream is forgotten


class Forwarded(NamedTuple):
    request: Outbound  # as the client sent it, since each node applies its own filters
    name: str  # of the model, after any profile and selector
    role: Role


class _EntryDownstream(Downstream):
    """It keeps what another node says of the conversation, for the stream and from the client."""

    stream: Stream | None = None

    async def comment(self, data: bytes, status: int, headers: RawHeaders) -> None:
        await super().comment(data, status, self._take_conversation(headers))

    async def begin(self, status: int, headers: RawHeaders, *, is_stream: bool) -> None:
        await super().begin(status, self._take_conversation(headers), is_stream=is_stream)

    def _take_conversation(self, headers: RawHeaders) -> RawHeaders:
        conversation = dict(headers).get(CONVERSATION)
        if self.stream and conversation:
            self.stream.conversation = conversation.decode("latin-1")
        return [header for header in headers if header[0] != CONVERSATION]


def _copy_of(refusal: Refusal) -> Refusal:
    """A variable that holds a raised error makes a reference cycle, which would keep the body."""
    return Refusal(refusal.code, refusal.message, retry_after=refusal.retry_after)


class ClusterRelay(Relay):
    def __init__(
        self, node: Node, streams: Streams, call: Call, local: Outbound, forwarded: Forwarded | None
    ) -> None:
        """`forwarded` is None for a request that another node has sent here."""
        super().__init__(node.runtime, streams, call, local, None)
        self._node = node
        self._forwarded = forwarded
        self._is_here = forwarded is None
        self.keeps_alive = forwarded is not None  # the entry node does, so it can try elsewhere

    async def _answer(self, down: Downstream) -> None:
        node = self._node
        call = self._call
        failure = None
        ask = node.routing_request(call)
        if self._forwarded is None:
            return await self._answer_here(ask, down)
        tried: list[str] = []
        while chosen := node.choose(call, ask, tried):
            tried.append(chosen)
            self._is_here = chosen == node.name
            try:
                if self._is_here:
                    return await self._answer_here(ask, down)
                return await self._forward(chosen, self._forwarded, down)
            except Refusal as refusal:
                if down.relaying or refusal.code not in WORTH_ANOTHER_NODE:
                    raise
                failure = _copy_of(refusal)
        tags = sorted({tag for c in node.candidates(call) for tag in c.offer.slots if tag})
        if not failure and call.tag and call.tag not in tags:
            raise unknown("tag", call.tag, tags)
        raise _copy_of(failure or shutting_down())

    def _downstream(self, send: Send) -> Downstream:
        down = _EntryDownstream(send, self._call, self._outbound.reply_headers, self._report)
        down.stream = self._stream
        return down

    def _report(self) -> RawHeaders:
        headers = super()._report()
        grant = self._call.progress.grant
        if grant and self._forwarded is None:
            headers.append((CONVERSATION, grant.conversation.encode()))
        return headers

    def _is_resumable(self) -> bool | None:
        """This node keeps the stream, as it is here that the client will ask again."""
        return super()._is_resumable() if self._is_here else True

    async def _answer_here(self, ask: RoutingRequest, down: Downstream) -> None:
        with self._runtime.requests.fetching_cache(self._call):
            self._node.membership.report_soon()
            await self._node.bring_cache(self._call.model, ask)
        await super()._answer(down)

    def _granted(self) -> None:
        self._node.membership.report_soon()

    async def _forward(self, name: str, forwarded: Forwarded, down: Downstream) -> None:
        node = self._node
        member = node.members[name]
        caller = Caller(
            owner=self._call.owner,
            name=self._call.key_name,
            role=forwarded.role,
            priority=self._call.priority,
            concurrency=self._call.concurrency,
        )
        token = node.auth.token(name, forwarded.request.path, caller, forwarded.name)
        target = Target(
            machine=self._runtime.machine,
            url=member.state.url,
            auth={},
            connect_timeout=CONNECT_TIMEOUT,
            sign=partial(node.auth.sign, token),
            receipt=node.auth.receipt(token),
        )
        self._runtime.requests.bypass(self._call, name)
        exchange = Exchange(forwarded.request, target, down)
        cause = "it stopped answering"
        refusal = None
        working = anyio.CancelScope()
        watching = anyio.CancelScope()

        async def watch() -> None:
            with watching:  # a cancelled task group would leave a reference cycle too
                await node.wait_until_lost(member)
                working.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            with working:
                try:
                    await exchange.run()
                    cause = ""
                except ReplyFailed as error:
                    cause = str(error)
                except Refusal as error:
                    message = f'On node "{name}": {error.message}'
                    refusal = Refusal(error.code, message, retry_after=error.retry_after)
            watching.cancel()
        if refusal:
            raise _copy_of(refusal)
        if not cause:
            return await exchange.finish()
        member.failed_at = self._runtime.clock.now()
        raise Refusal("node_failed", f'Node "{name}" failed this request: {cause}.')
