"""The interface to an API that clients speak."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from swapper.api.dialects import sse
from swapper.api.dialects.body import Body
from swapper.api.dialects.replies import Chunk
from swapper.cache.prompts import Format
from swapper.config.sections import PromptDefaults
from swapper.engines.capabilities import Fields
from swapper.engines.message_order import Order

Json = dict[str, Any]
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def examples(defaults: PromptDefaults) -> list[Json]:
    """The messages with which a model's every chat begins."""
    return [{"role": role, "content": text} for role, text in defaults.messages]


@dataclass(frozen=True)
class Asked:
    """What the translation of a reply needs to know of its request."""

    body: Body
    seconds: Callable[[], tuple[float, float]]  # so far: in all, and before it could run


@dataclass(frozen=True)
class Dialect:
    """An API that clients speak. By default, servers speak it too and its errors are OpenAI's."""

    paths: tuple[str, ...] = ()  # of its routes that generate text
    prompt_format: Format = "chat"  # of the body, or of the one that `as_chat` gives
    other_paths: tuple[str, ...] = ()  # the ends of those with the same requests and errors
    pins_by_chat: bool = False  # servers speak it too, so `as_chat` is sent only to pin a slot
    stream_type: str = sse.CONTENT_TYPE

    def as_chat(self, body: Body) -> Body | None:
        """The same as a chat request, where the server needs that. Raises Refusal."""
        return None

    def server_path(self, body: Body) -> str:
        """The server's route for the translated chat request."""
        return "/v1/chat/completions"

    def wants_stream(self, body: Body) -> bool:
        return body.get("stream") is True

    def from_chat(self, reply: Chunk, asked: Asked) -> bytes:
        """The server's whole reply to a translated request, in this dialect."""
        raise NotImplementedError

    def from_chat_stream(self, asked: Asked) -> Callable[[Chunk], bytes]:
        """A function that translates each event of one streamed reply into this dialect."""
        raise NotImplementedError

    def shown(self, data: bytes) -> bytes:
        """A whole reply or some events of a stream, with any field that only this API has."""
        return data

    def with_fields(self, body: Body, fields: Fields) -> bytes:
        """The body for llama-server, with these of its own fields."""
        return body.encode(fields)

    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        """The body with the model's defaults for what the request leaves out."""
        return Body({"stop": list(defaults.stop)} | body.fields) if defaults.stop else body

    def roles(self, body: Body) -> list[Any]:
        return []

    def joined(self, body: Body, refused: Container[Order]) -> Body:
        """The body with its messages in an order that the chat template takes."""
        return body

    def can_continue(self, body: Body) -> bool:
        """Whether `continued` would give the rest of its reply. A grammar would start again."""
        is_free = not any(map(body.get, ("grammar", "json_schema")))
        is_free &= body.get("response_format") in (None, {"type": "text"})
        is_free &= body.get("tool_choice") in (None, "auto", "none")
        return is_free and self._ends_before_reply(body)

    def _ends_before_reply(self, body: Body) -> bool:
        return self.prompt_format == "completion" and isinstance(body.get("prompt"), str)

    def continued(self, body: Body, reasoning: str, text: str) -> Body:
        """The request for the rest of a reply that starts with these."""
        return Body(body.fields | {"prompt": body.get("prompt") + text})

    def keep_alive(self, reply_id: str) -> bytes:
        """What a stream is sent while it waits."""
        return b": keep-alive\n\n"

    def first_keep_alive(self) -> tuple[bytes, str]:
        """The first keep-alive, and the id that it gives the reply, if it must give one."""
        return self.keep_alive(""), ""

    def progress(self, model: str, text: str, now: float) -> bytes:
        """An event that shows the text, for `sendLoadingState`. Empty if clients can't show it."""
        return b""

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "code": code, "param": None}}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return sse.event(self.error_body(status, code, message))

    def server_error_body(self, error: Json) -> Json | None:
        """An error in place of the server's own, if this API's clients could not read that."""
        return None

    def server_error_event(self, error: Json, user_agent: bytes) -> bytes:
        """The server's own error with all its fields, as this API's clients expect it."""
        if self.stream_type != sse.CONTENT_TYPE:
            return self.error_event(502, "model_failed", str(error["message"]))
        return sse.event({"error": error})
