"""Replies that go on after their client has left, and can be fetched again.

llama-server offers this to a stream with `X-Conversation-Id`. swapper keeps the header from it and
does the same itself: so the reply counts as running, belongs to one key, and outlives a swap.
"""

import asyncio
from collections.abc import AsyncIterator
from contextvars import Context
from typing import Any

import anyio
from starlette.types import Message, Send

from swapper.cache.records import ToForget
from swapper.config.units import MIB
from swapper.errors import Refusal
from swapper.runtime import Call
from swapper.system.clock import Clock

HEADER = b"x-conversation-id"
# Of one stream, as in llama-server.
KEPT_BYTES = 4 * MIB
KEPT_SECONDS = 300
# Of all the streams that have ended.
FINISHED_BYTES = 64 * MIB
FINISHED_COUNT = 1000


class Stream:
    def __init__(self, name: str, call: Call) -> None:
        self.name = name
        self.owner = call.owner
        self._clock = call.clock
        self.call: Call | None = call  # until it ends
        self.session = call.conversation.session if call.conversation else None
        self.conversation: str | None = None  # as far as it is known
        self.begun_at = call.started  # that conversation
        self.started_at = int(self._clock.wall())
        self.completed_at = 0
        self.data = bytearray()
        self.dropped = 0  # its end, and the bytes before that
        self.is_listed = True
        self.has_client = True
        self._changed = anyio.Event()

    @property
    def size(self) -> int:
        return self.dropped + len(self.data)

    def is_covered_by(self, to_forget: ToForget) -> bool:
        self._note_grant()
        return to_forget.covers(self.owner, self.conversation, self.session, self.begun_at)

    def _note_grant(self) -> None:
        if self.call and (grant := self.call.progress.grant):
            self.conversation = grant.conversation
            self.begun_at = grant.begun_at

    def recording(self, send: Send) -> Send:
        async def record(message: Message) -> None:
            self.data += message.get("body", b"")
            if (excess := len(self.data) - KEPT_BYTES) > 0:
                del self.data[:excess]
                self.dropped += excess
            self._wake_readers()
            if self.has_client:
                await send(message)

        return record

    def finish(self) -> None:
        self._note_grant()
        self.completed_at = int(self._clock.wall())
        self.call = None  # it holds the whole request
        self._wake_readers()

    def stop(self) -> None:
        if self.call:
            self.call.interruption.interrupt(
                Refusal("cancelled", "The reply was stopped by its client.")
            )

    async def follow(self, offset: int) -> AsyncIterator[bytes]:
        """It ends early, and so without the last event, for a reader that has fallen behind."""
        while offset >= self.dropped and (self.call or offset < self.size):
            if offset < self.size:
                offset += len(piece := bytes(self.data[offset - self.dropped :]))
                yield piece
            else:
                await self._changed.wait()

    def describe(self) -> dict[str, Any]:
        return {
            "conversation_id": self.name,
            "is_done": self.call is None,
            "total_bytes": self.size,
            "started_at": self.started_at,
            "completed_at": self.completed_at,
        }

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()


class Streams:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._streams: dict[tuple[str, str], Stream] = {}  # by owner and name; the oldest first
        self._timer: asyncio.TimerHandle | None = None

    def open(self, name: str, call: Call) -> Stream:
        """A conversation has one stream at a time."""
        self._expire()
        if earlier := self._streams.get((call.owner, name)):
            self.drop(earlier)
        stream = self._streams[call.owner, name] = Stream(name, call)
        if self._timer is None:
            self._keep_expiring()
        return stream

    def of(self, owner: str) -> dict[str, Stream]:
        self._expire()
        return {name: stream for (o, name), stream in self._streams.items() if o == owner}

    def drop(self, stream: Stream) -> None:
        """One that nobody could read any more is stopped."""
        if stream.is_listed:
            stream.is_listed = False
            del self._streams[stream.owner, stream.name]
            if not stream.has_client:
                stream.stop()

    def forget(self, to_forget: ToForget) -> None:
        for stream in list(self._streams.values()):
            if stream.is_covered_by(to_forget):
                self.drop(stream)

    def _keep_expiring(self) -> None:
        """A reply's text must go in its time even if nobody asks for a stream again."""
        self._expire()
        self._timer = None
        if self._streams:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(KEPT_SECONDS / 30, self._keep_expiring, context=Context())

    def _expire(self) -> None:
        finished = [stream for stream in self._streams.values() if stream.call is None]
        finished.sort(key=lambda stream: stream.completed_at, reverse=True)
        size = 0
        oldest = self._clock.wall() - KEPT_SECONDS
        for count, stream in enumerate(finished, start=1):
            size += len(stream.data)
            if stream.completed_at < oldest or size > FINISHED_BYTES or count > FINISHED_COUNT:
                self.drop(stream)
