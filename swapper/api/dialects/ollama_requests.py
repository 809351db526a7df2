"""A request in Ollama's API, and the same for llama-server."""

import math
from collections import deque
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from swapper.api.dialects.base import Json
from swapper.api.dialects.body import Body
from swapper.config.units import parse_duration
from swapper.errors import Refusal

_SAME_OPTIONS = (
    "temperature top_k top_p min_p typical_p seed stop repeat_penalty repeat_last_n "
    "presence_penalty frequency_penalty mirostat mirostat_tau mirostat_eta"
)
OPTIONS = {name: name for name in _SAME_OPTIONS.split()} | {"num_predict": "max_tokens"}
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by the start of their base64


class _Function(Struct):
    name: str = ""
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaRequest(Struct):
    """Of any of the routes that name a model."""

    model: str | None = None
    name: str | None = None  # the older word for it
    stream: bool | None = None
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None

    @classmethod
    def of(cls, body: Body) -> Self:
        """Raises Refusal."""
        try:
            return msgspec.json.decode(body.encode({}), type=cls)
        except ValueError as error:
            raise Refusal("invalid_request", f"This is not an Ollama request: {error}.") from None

    @property
    def is_empty(self) -> bool:
        """Then it only loads or unloads the model."""
        return True

    def without_effect(self) -> dict[str, str]:
        """Those of its own fields that swapper knows and does not honour, with the reasons."""
        return {}

    @property
    def ttl(self) -> float | None:
        """Raises Refusal."""
        if (given := self.keep_alive) is None or given == "":
            return None
        try:
            text = f"{given:f}" if isinstance(given, float) else given.strip()
            seconds = parse_duration(text.removeprefix("-"))
        except ValueError as error:
            raise Refusal("invalid_request", f"keep_alive: {error}.") from None
        return math.inf if text.startswith("-") and seconds else seconds


class TextRequest(OllamaRequest):
    """Of /api/chat or /api/generate."""

    messages: list[_Message] | None = None
    tools: list[Any] | None = None
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: list[int] | None = None
    images: list[str] | None = None
    raw: bool | None = None
    format: str | dict[str, Any] | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    truncate: bool | None = None
    shift: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.prompt or self.suffix or self.images)

    def without_effect(self) -> dict[str, str]:
        given = [name for name in ("truncate", "shift") if getattr(self, name)]
        return dict.fromkeys(given, "a prompt that is too long is refused")

    def as_chat(self) -> Json:
        messages = self.messages or [
            *([_Message("system", self.system)] if self.system else []),
            _Message("user", self.prompt, images=self.images),
        ]
        chat = self._common() | {"messages": _chat_messages(messages)}
        if self.tools:
            chat["tools"] = [
                {"type": "function"} | t if isinstance(t, dict) else t for t in self.tools
            ]
        if self.think is not None:
            level = {"reasoning_effort": self.think} if isinstance(self.think, str) else {}
            chat["chat_template_kwargs"] = {"enable_thinking": bool(self.think), **level}
        if schema := self._schema():
            chat["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        if self.logprobs:
            chat |= {"logprobs": True, "top_logprobs": max(1, self.top_logprobs or 0)}
        return chat

    def as_completion(self) -> Json:
        if self.images or self.logprobs:
            raise Refusal(
                "invalid_request", "`images` and `logprobs` don't work with `raw` or `suffix`."
            )
        middle = {"input_prefix": self.prompt or "", "input_suffix": self.suffix}
        schema = {"json_schema": schema} if (schema := self._schema()) else {}
        return self._common() | schema | (middle if self.suffix else {"prompt": self.prompt})

    def _common(self) -> Json:
        if self.template or self.context:
            fixes = "The model's own template is used", "Send the history to /api/chat"
            name, fix = ("template", fixes[0]) if self.template else ("context", fixes[1])
            raise Refusal("invalid_request", f"swapper can't honour `{name}`. {fix}.")
        options = (self.options or {}).items()
        fields = {
            OPTIONS[name]: value for name, value in options if name in OPTIONS and value is not None
        }
        if isinstance(limit := fields.get("max_tokens"), int | float) and limit <= 0:
            del fields["max_tokens"]
        return fields | {"model": self.model, "stream": self.stream is not False}

    def _schema(self) -> Json | None:
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise Refusal("invalid_request", '`format` must be "json" or a JSON schema.')
        return {"type": "object"} if self.format == "json" else self.format or None  # type: ignore[return-value]


def _chat_messages(messages: list[_Message]) -> list[Json]:
    """Ids are optional here. One that is made up goes by position, so that it lasts."""
    turned: list[Json] = []
    unanswered: deque[Json] = deque()
    for position, message in enumerate(messages):
        one: Json = {"role": message.role.lower(), "content": _content(message)}
        if message.thinking:
            one["reasoning_content"] = message.thinking
        if calls := message.tool_calls:
            one["tool_calls"] = [_call(c, f"{position:06}{n:03}") for n, c in enumerate(calls)]
            unanswered = deque(one["tool_calls"])
        if one["role"] == "tool":
            one |= _answered(message, unanswered)
        turned.append(one)
    return turned


def _content(message: _Message) -> str | list[Json]:
    if not message.images:
        return message.content or ""
    urls = (
        f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}" for data in message.images
    )
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*images, {"type": "text", "text": message.content or ""}]


def _call(call: _ToolCall, made_up_id: str) -> Json:
    given = call.function.arguments
    arguments = given if isinstance(given, str) else msgspec.json.encode(given or {}).decode()
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or made_up_id, "type": "function", "function": function}


def _answered(result: _Message, unanswered: deque[Json]) -> Json:
    def is_meant(call: Json) -> bool:
        if result.tool_call_id:
            return bool(call["id"] == result.tool_call_id)
        return not result.tool_name or call["function"]["name"] == result.tool_name

    if (call := next(filter(is_meant, unanswered), None)) is None:
        return {"tool_call_id": result.tool_call_id or "", "name": result.tool_name or ""}
    unanswered.remove(call)
    return {"tool_call_id": call["id"], "name": call["function"]["name"]}
