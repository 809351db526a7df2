"""Making one stream of a reply's start and of the rest, which another request has generated."""

from typing import Any

import msgspec

from swapper.api.dialects import sse
from swapper.api.dialects.base import Json
from swapper.api.dialects.replies import Chunk, decode

_OPENINGS = (
    *("message_start", "content_block_start", "response.created", "response.in_progress"),
    *("response.output_item.added", "response.content_part.added"),
)
_ID_KINDS = ("chatcmpl-", "resp_", "rs_", "msg_")
_GENERATED = ("completion_tokens", "output_tokens", "predicted_n", "tokens_predicted")
_PROMPT = ("prompt_tokens", "input_tokens", "tokens_evaluated")
_NESTED = ("response", "output", "item", "usage", "timings")


class Joiner:
    """The rest opens the reply and its parts again, under new ids, and counts from zero."""

    def __init__(self) -> None:
        self._opened: set[tuple[str, str]] = set()
        self._ids: dict[str, str] = {}
        self.tokens_sent = 0

    def note(self, chunk: Chunk) -> None:
        """Each event of the start, as it is sent."""
        if chunk.type in _OPENINGS or not self._ids:
            self._opened.add(_opening(chunk))
            name = (chunk.item or chunk.response or chunk).id
            self._ids.setdefault(_kind_of(name), name)

    @property
    def response_id(self) -> str:
        return self._ids.get("resp_", "")

    def rewrite(self, events: bytes) -> bytes:
        return b"".join(map(self._rewrite, sse.split(events)))

    def _rewrite(self, event: bytes) -> bytes:
        data = b"".join(sse.payloads(event))
        if (chunk := decode(data)) is None:
            return event
        if chunk.type in _OPENINGS and _opening(chunk) in self._opened:
            return b""
        return sse.event(self._corrected(msgspec.json.decode(data)), chunk.type or None)

    def _corrected(self, fields: Json) -> Json:
        return {name: self._value(name, value) for name, value in fields.items()}

    def _value(self, name: str, value: Any) -> Any:
        if name in ("id", "item_id") and isinstance(value, str) and (kind := _kind_of(value)):
            return self._ids.get(kind, value)
        if isinstance(value, int) and name in _GENERATED + _PROMPT:
            return value + (self.tokens_sent if name in _GENERATED else -self.tokens_sent)
        if name in _NESTED and isinstance(value, list):
            return [self._corrected(item) for item in value]
        return self._corrected(value) if name in _NESTED and isinstance(value, dict) else value


def _opening(chunk: Chunk) -> tuple[str, str]:
    part = chunk.item or chunk.content_block
    return chunk.type, part.type if part else ""


def _kind_of(name: str) -> str:
    return next((kind for kind in _ID_KINDS if name.startswith(kind)), "")
