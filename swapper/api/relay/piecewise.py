"""Sending texts to embed or rank in pieces, so that others get in between and none fails them.

llama-server fails a whole request without naming the text, if one is too long or if those in its
slots overflow the KV pool together. The texts of such a piece are sent again one by one.
"""

import contextlib
from dataclasses import dataclass, field, replace

import httpx
import msgspec
from anyio.to_thread import run_sync

from swapper.api.dialects.body import Body
from swapper.api.dialects.embed import Embed
from swapper.api.dialects.replies import decode, error_in
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.exchange import Exchange, ReplyFailed
from swapper.api.relay.outbound import Outbound, Target
from swapper.api.relay.pieces import Answer, Piece, Whole
from swapper.engines.capabilities import EngineError
from swapper.engines.texts import TooLong
from swapper.errors import Refusal, model_failed

FEWEST_BYTES_PER_TOKEN = 3  # in ordinary text and code


class GaveWay(Exception):
    """It is another caller's turn, so the request waits again before its next piece."""


@dataclass
class Job:
    """A request in pieces, with the answers so far. It lasts from one lease to the next."""

    whole: Whole
    pieces: list[Piece]
    may_cut_texts: bool
    waiting: list[Piece] = field(default_factory=list)  # the next one last
    answers: list[Answer] = field(default_factory=list)
    made_by: str | None = None  # the fingerprint of the server that gave them

    @classmethod
    async def of(cls, outbound: Outbound, slots: int) -> "Job | None":
        """None for a request that goes on as it is. Raises Refusal."""
        body = outbound.chat or outbound.body
        if not (outbound.embeds_or_ranks and isinstance(body, Body)):
            return None
        return await run_sync(cls._of, outbound, body, slots)

    @classmethod
    def _of(cls, outbound: Outbound, body: Body, slots: int) -> "Job | None":
        whole = Whole.of(outbound.server_path, body)
        if whole is None:
            return None
        dialect = outbound.dialect
        asked = outbound.body
        may_cut = isinstance(dialect, Embed) and isinstance(asked, Body) and dialect.may_cut(asked)
        return cls(whole, whole.cut(slots), may_cut)

    def go_on_with(self, fingerprint: str) -> None:
        """Vectors of two models must never be mixed, so another server begins it afresh."""
        if self.made_by != fingerprint:
            self.made_by = fingerprint
            self.waiting = self.pieces[::-1]
            self.answers = []

    def split_next(self) -> None:
        self.waiting += reversed(self.waiting.pop().one_by_one())


class PiecewiseExchange(Exchange):
    """The client gets the joined reply, or the first error, as if from one request."""

    def __init__(self, outbound: Outbound, target: Target, down: Downstream, job: Job) -> None:
        super().__init__(outbound, target, down)
        lease = target.lease
        assert lease
        assert lease.server.texts
        assert lease.server.capabilities
        self._job = job
        self._lease = lease
        self._texts = lease.server.texts
        self._capabilities = lease.server.capabilities
        self._has_overflowed = False

    async def _send(self, request: httpx.Request) -> httpx.Response:
        """Raises GaveWay and Refusal."""
        job = self._job
        job.go_on_with(self._capabilities.fingerprint)
        try:
            self._check_embeds()
            response = await self._send_all(request)
        except EngineError as error:
            self._outcome.end = "broken"
            raise ReplyFailed(str(error)) from None
        except Refusal:
            self._outcome.end = "refused"
            raise
        content = response.content
        if not response.is_error:
            content = await run_sync(job.whole.join, job.answers)
            self.reply.count(sum(answer.tokens or 0 for answer in job.answers))
        headers = response.headers.copy()
        headers["content-length"] = str(len(content))
        stream = httpx.ByteStream(content)
        return httpx.Response(response.status_code, headers=headers, stream=stream)

    def _check_embeds(self) -> None:
        """Only the server's own route may give a reranker's raw output, as some read scores so."""
        if self._texts.only_ranks and self._outbound.server_path == "/v1/embeddings":
            cause = f'"{self._lease.model.id}" is a reranker, and gives no embeddings'
            raise Refusal("invalid_request", f"{cause}. Use /v1/rerank, or an embedding model.")

    async def _send_all(self, request: httpx.Request) -> httpx.Response:
        """The reply to the last piece, or an error that another try would not mend."""
        job = self._job
        while True:
            is_alone = self._needs_pool_alone(job.waiting[-1])
            if is_alone:
                job.split_next()
            piece = job.waiting[-1]
            response = await self._send_piece(request, piece, is_alone=is_alone)
            if response.is_error:
                if await self._mend(_error_of(response), was_alone=is_alone):
                    continue
                return response
            job.answers.append(await self._read(piece, response.content))
            job.waiting.pop()
            if not job.waiting:
                return response
            if self._lease.should_give_way():
                self._outcome.end = "answered"
                raise GaveWay

    def _needs_pool_alone(self, piece: Piece) -> bool:
        """After an overflow, the server is spared the next ones that can be foreseen."""
        pool = self._capabilities.pool
        if not (pool and self._texts.pool.has_overflowed):
            return self._has_overflowed
        most_tokens = max(map(len, piece.texts)) // FEWEST_BYTES_PER_TOKEN
        return self._has_overflowed or most_tokens > pool // self._capabilities.slots

    async def _send_piece(
        self, request: httpx.Request, piece: Piece, *, is_alone: bool
    ) -> httpx.Response:
        """The reply has been read."""
        pool = self._texts.pool
        async with pool.alone() if is_alone else pool.together():
            response = await super()._send(_with_body(request, self._job.whole.body_of(piece)))
            async with contextlib.aclosing(response):
                await response.aread()
        return response

    async def _read(self, piece: Piece, reply: bytes) -> Answer:
        whole = self._job.whole
        try:
            answer = await run_sync(whole.read, piece, reply)
        except (ValueError, LookupError) as error:
            cause = f"The model's reply can't be read: {error!r}."
            raise model_failed(self._lease.model.id, cause) from None
        if answer.tokens is None and not whole.ranks:
            texts = [msgspec.json.decode(text) for text in piece.texts]
            return replace(answer, tokens=await self._texts.count(texts))
        return answer

    async def _mend(self, error: str, *, was_alone: bool) -> bool:
        """Change how the next piece is sent. Returns whether that is worth a try."""
        job = self._job
        piece = job.waiting[-1]
        if self._lease.server.has_overflowed(error):
            self._texts.pool.has_overflowed = True
            self._has_overflowed = True
            return not was_alone
        too_long = self._texts.too_long(error)
        if too_long is None:
            return False
        if len(piece.texts) > 1:
            job.split_next()
            return True
        text = msgspec.json.decode(piece.texts[0])
        if not (job.may_cut_texts and isinstance(text, str)):
            raise self._refusal(piece.first, too_long)
        tokens = await self._texts.start_of(text, too_long.limit)
        job.waiting[-1] = replace(piece, texts=[msgspec.Raw(msgspec.json.encode(tokens))])
        return True

    def _refusal(self, index: int, too_long: TooLong) -> Refusal:
        """It has Ollama's words, for which clients look."""
        whole = self._job.whole
        name = f"{whole.field}[{index}]"
        if whole.ranks:
            name += ", with the query,"
        sizes = f'has {too_long.tokens} tokens, and "{self._lease.model.id}" takes {too_long.limit}'
        fixes = ", or ".join(filter(None, ("Split the text", too_long.remedy)))
        message = f"{name} {sizes}: the input length exceeds the context length. {fixes}."
        return Refusal("invalid_request", message)


def _error_of(response: httpx.Response) -> str:
    chunk = decode(response.content)
    error = error_in(response.content, chunk) if chunk else None
    return str(error["message"]) if error else ""


def _with_body(request: httpx.Request, content: bytes) -> httpx.Request:
    headers = request.headers.copy()
    del headers["content-length"]
    return httpx.Request(
        request.method,
        request.url,
        headers=headers,
        content=content,
        extensions=request.extensions,
    )
