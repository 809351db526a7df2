"""A server's reply, turned into what its client is sent. It may span two requests to the server."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from swapper.api.dialects import sse
from swapper.api.dialects.base import Asked, Dialect, Json
from swapper.api.dialects.replies import Chunk, ReplyReader, decode, error_in
from swapper.api.relay.joining import Joiner
from swapper.api.relay.outbound import Outbound, Target
from swapper.cache.conversations import Usage
from swapper.runtime import Call
from swapper.service.callers import is_path, without_paths

_MODEL_WITH_A_SLASH = re.compile(rb'"model": ?"([^"\\/]*[\\/][^"]*)(?<!\\)"')


class Reply:
    def __init__(self, outbound: Outbound, target: Target, dialect: Dialect, call: Call) -> None:
        self.reader = ReplyReader()
        self._joiner = Joiner()
        self._dialect = dialect
        self._is_ours = target.lease is not None and outbound.dialect is not None
        self._headers = outbound.headers
        self._name = _model_field(outbound.name)
        self._own_names = [_model_field(name) for name in target.own_names if outbound.name]
        self._in_place_of_paths = None if call.is_admins else outbound.name or call.model
        self._describes = outbound.method == "GET"
        self._translate: Callable[[Chunk], bytes] | None = None
        self._unsent: list[bytes] = []
        self._chunks: list[Chunk | None] = []  # of those events
        self._asked: Asked | None = None
        self._is_continued = False
        self.has_sent_tool_call = False

    @property
    def is_translated(self) -> bool:
        return self._asked is not None

    def translate_from_chat(self, asked: Asked) -> None:
        if self._asked is None:
            self._asked = asked
            self._translate = self._dialect.from_chat_stream(asked)

    def whole(self, data: bytes, *, is_read: bool) -> bytes:
        """What the client gets for a reply that is no stream."""
        chunk = self.reader.read(data) if is_read else None
        if self._asked and self.reader.error:
            own_error = self._dialect.server_error_body(self.reader.error)
            if own_error:
                data = msgspec.json.encode(own_error)
        elif self._asked and chunk and (chunk.choices or chunk.stop or chunk.data):
            data = self._dialect.from_chat(chunk, self._asked)
        elif self._describes and self._in_place_of_paths:
            with contextlib.suppress(ValueError, RecursionError):  # such as a file of its page
                described = without_paths(msgspec.json.decode(data), self._in_place_of_paths)
                return msgspec.json.encode(described)
        return self._renamed(data)

    def count(self, tokens: int | None) -> None:
        """Note the tokens of texts that were embedded or ranked, if they are known."""
        if tokens:
            self.reader.usage = Usage(reused=0, evaluated=tokens, generated=0)

    def read(self, events: bytes) -> None:
        self._unsent.append(events)
        self._chunks += [self.reader.read(data) for data in sse.payloads(events)]

    def take(self, known_id: str) -> bytes:
        """What the client gets for the events that have been read, under the id that it knows."""
        events = b"".join(self._unsent)
        chunks = self._chunks
        self._unsent = []
        self._chunks = []
        self.has_sent_tool_call = self.reader.has_tool_call
        self.reader.mark()
        failure = b""
        if self.reader.error and (self._is_ours or self._asked):
            others = [event for event in sse.split(events) if not _is_error(event)]
            if len(others) < len(sse.split(events)):
                events = b"".join(others)
                failure = self.error_event(self.reader.error)
        if self._is_continued:
            events = self._joiner.rewrite(events)
            chunks = [decode(data) for data in sse.payloads(events)]
        else:
            for chunk in filter(None, chunks):
                self._joiner.note(chunk)
        if self._translate:
            events = b"".join(map(self._translate, filter(None, chunks)))
        if known_id and self.id not in ("", known_id):  # keep-alives have opened it
            if any(chunk and chunk.type == "response.created" for chunk in chunks):
                events = b"".join(e for e in sse.split(events) if b'"response.created"' not in e)
            events = events.replace(self.id.encode(), known_id.encode())
        return self._renamed(events) + failure

    @property
    def id(self) -> str:
        return self._joiner.response_id

    @property
    def usage(self) -> Usage | None:
        """The reply's token counts, with what was generated before an overflow."""
        usage = self.reader.usage
        return usage and replace(usage, generated=usage.generated + self._joiner.tokens_sent)

    def error_event(self, error: Json) -> bytes:
        user_agent = dict(self._headers).get(b"user-agent", b"")
        return self._dialect.server_error_event(error, user_agent)

    def rewind(self) -> tuple[str, str]:
        """Drop what has not been sent, and give the reasoning and the text that have."""
        self._unsent = []
        self._chunks = []
        return self.reader.rewind()

    def continue_after(self, tokens: int) -> None:
        self._is_continued = True
        self._joiner.tokens_sent = tokens

    def _renamed(self, data: bytes) -> bytes:
        """The data with the name that the client knows in its `model` fields.

        Inside a text the quotes would be escaped, so only the field itself can match.
        """
        for own in self._own_names:
            data = data.replace(own, self._name)
        if self._in_place_of_paths:
            data = _MODEL_WITH_A_SLASH.sub(partial(_without_path, self._in_place_of_paths), data)
        return self._dialect.shown(data)


def _without_path(name: str, field: re.Match[bytes]) -> bytes:
    return _model_field(name) if is_path(field[1].decode(errors="replace")) else field[0]


def _model_field(name: str) -> bytes:
    return b'"model":' + msgspec.json.encode(name)


def _is_error(event: bytes) -> bool:
    data = b"".join(sse.payloads(event))
    return bool((chunk := decode(data)) and error_in(data, chunk))
