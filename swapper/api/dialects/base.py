"""The interface to an API that clients speak."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from swapper.api.dialects import sse
from swapper.api.dialects.body import Body
from swapper.api.dialects.replies import Chunk
from swapper.cache.prompts import Format

Json = dict[str, Any]
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Dialect:
    """As it stands, the server speaks it too, and its errors are OpenAI's."""

    # Those that generate text. swapper serves the first, and the others under /upstream.
    paths: tuple[str, ...] = ()
    prompt_format: Format = "chat"  # of the body, or of the one that `as_chat` gives
    other_paths: tuple[str, ...] = ()  # whose errors have its shape
    pins_by_chat: bool = False  # servers speak it too, so `as_chat` is sent only to pin a slot
    stream_type: str = sse.CONTENT_TYPE

    def as_chat(self, body: Body) -> Body | None:
        """The same as a chat request, where the server needs that. Raises Refusal."""
        return None

    def from_chat(self, reply: Chunk) -> bytes:
        """A whole reply to what `as_chat` gave."""
        raise NotImplementedError

    def from_chat_stream(self) -> Callable[[Chunk], bytes]:
        """Translates the events of one such reply."""
        raise NotImplementedError

    def keep_alives(self) -> Iterator[bytes]:
        """What a stream is sent while it waits."""
        return itertools.repeat(b": keep-alive\n\n")

    def progress(self, model: str, text: str) -> bytes:
        """For `sendLoadingState`, if its clients can show that."""
        return b""

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "code": code, "param": None}}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return sse.event(self.error_body(status, code, message))

    def after_server_error(self, message: str) -> bytes:
        """To follow the server's own error event, where clients would miss that."""
        return b""
