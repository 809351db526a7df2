"""Sending a large request on in pieces, so that other callers get in between."""

import contextlib
from dataclasses import dataclass, field

import httpx
from anyio.to_thread import run_sync

from swapper.api.dialects.body import Body
from swapper.api.relay import pieces
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.exchange import Exchange
from swapper.api.relay.outbound import Outbound, Target
from swapper.api.relay.pieces import Piece


class GaveWay(Exception):
    """It is another caller's turn, so the request waits again before its next piece."""


@dataclass
class Job:
    """A request in pieces, with the replies so far. It lasts from one lease to the next."""

    path: str
    whole: Body
    pieces: list[Piece]
    replies: list[tuple[Piece, bytes]] = field(default_factory=list)
    made_by: str | None = None  # the fingerprint of the server that gave them

    @classmethod
    async def of(cls, outbound: Outbound, slots: int) -> "Job | None":
        """None for a request that goes on whole."""
        whole = outbound.chat or outbound.body
        if not (outbound.embeds_or_ranks and isinstance(whole, Body)):
            return None
        path = outbound.server_path
        found = await run_sync(pieces.cut, path, whole, slots)
        return cls(path, whole, found) if found else None


class PiecewiseExchange(Exchange):
    """The client gets the joined reply, or the first error, as if from one request."""

    def __init__(self, outbound: Outbound, target: Target, down: Downstream, job: Job) -> None:
        super().__init__(outbound, target, down)
        self._job = job

    async def _send(self, request: httpx.Request) -> httpx.Response:
        """Raises GaveWay."""
        job = self._job
        lease = self._target.lease
        assert lease
        found = lease.server.capabilities
        assert found
        if job.made_by != found.fingerprint:  # vectors of two models must never be mixed
            job.replies.clear()
            job.made_by = found.fingerprint
        while True:
            piece = job.pieces[len(job.replies)]
            response = await super()._send(_with_body(request, piece.body))
            if response.is_error:
                return response
            async with contextlib.aclosing(response):
                job.replies.append((piece, await response.aread()))
            if len(job.replies) == len(job.pieces):
                break
            if lease.should_give_way():
                self._outcome.end = "answered"
                raise GaveWay
        joined = await run_sync(pieces.join, job.path, job.whole, job.replies)
        response.headers["content-length"] = str(len(joined))
        return httpx.Response(200, headers=response.headers, stream=httpx.ByteStream(joined))


def _with_body(request: httpx.Request, body: Body) -> httpx.Request:
    headers = request.headers.copy()
    del headers["content-length"]
    return httpx.Request(
        request.method,
        request.url,
        headers=headers,
        content=body.encode({}),
        extensions=request.extensions,
    )
