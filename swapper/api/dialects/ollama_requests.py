"""A request in Ollama's API, and the same for llama-server."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
from msgspec import Struct

from swapper.api.dialects import ollama_history, ollama_media, ollama_prompts
from swapper.api.dialects.base import Json
from swapper.api.dialects.body import Body
from swapper.api.dialects.ollama_history import Said
from swapper.config.sections import PromptDefaults
from swapper.config.units import parse_duration
from swapper.engines.ollama_parameters import LARGEST_COUNT, as_llama_takes_it
from swapper.errors import Refusal

_SAME_OPTIONS = (
    "temperature top_k top_p min_p typical_p seed stop repeat_penalty repeat_last_n "
    "presence_penalty frequency_penalty mirostat mirostat_tau mirostat_eta"
)
OPTIONS = {name: name for name in _SAME_OPTIONS.split()} | {"num_predict": "max_tokens"}


@dataclass(frozen=True)
class Traits:
    """What the translation of a request needs to know of its model."""

    defaults: PromptDefaults = PromptDefaults()
    levels: tuple[str, ...] | None = None  # of thinking, if they are known


def in_lower_case(body: Body) -> Body:
    """Ollama reads the names of fields in any case, which clients in C# rely on."""
    if all(name == name.lower() for name in body.fields):
        return body
    lowered = Body({name.lower(): value for name, value in body.fields.items()})
    if isinstance(messages := lowered.get("messages"), list):
        lowered.fields["messages"] = [
            {name.lower(): value for name, value in one.items()} if isinstance(one, dict) else one
            for one in messages
        ]
    return lowered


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
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    truncate: bool | None = None
    shift: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.prompt or self.suffix or self.images)

    def without_effect(self) -> dict[str, str]:
        given = [name for name in ("truncate", "shift") if getattr(self, name)]
        return dict.fromkeys(given, "a prompt that is too long is refused")

    @property
    def all_images(self) -> list[str]:
        in_messages = (data for message in self.messages or () for data in message.images or ())
        return [*(self.images or ()), *in_messages]

    def history(self) -> list[Said]:
        """The conversation of /api/generate, up to its prompt. Raises Refusal."""
        earlier = ollama_history.decode(self.context or ())
        if self.system:
            earlier = [Said("system", self.system), *(s for s in earlier if s.role != "system")]
        return [*earlier, Said("user", self.prompt or "")]

    def level(self, traits: Traits) -> str:
        """The level of thinking to ask for. One that the model lacks leaves it its default."""
        if not isinstance(self.think, str):
            return ""
        if traits.levels is None or self.think in traits.levels:
            return self.think
        return traits.levels[-1] if self.think == "max" and traits.levels else ""

    def as_chat(self, traits: Traits = Traits()) -> Json:
        messages = self.messages
        if not messages:
            messages = [_Message(said.role, said.content, said.thinking) for said in self.history()]
            messages[-1].images = self.images
        chat: Json = self._common(traits) | {"messages": _chat_messages(messages)}
        if self.tools:
            chat["tools"] = [_tool(tool) for tool in self.tools]
        if self.think not in (None, ""):
            chat["chat_template_kwargs"] = {"enable_thinking": bool(self.think)}
        if level := self.level(traits):
            chat["chat_template_kwargs"]["reasoning_effort"] = level
        if schema := self._schema():
            chat["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        if self.logprobs:
            chat |= {"logprobs": True, "top_logprobs": max(1, self.top_logprobs or 0)}
        return chat

    def as_completion(self, traits: Traits) -> Json:
        """For a prompt that the model's chat template doesn't lay out."""
        fields = self._common(traits) | self._prompt_fields(traits.defaults)
        if self.images and not self.suffix:
            fields["prompt"] = ollama_media.raw_prompt(fields["prompt"], self.images)
        if schema := self._schema():
            fields["json_schema"] = schema
        if self.logprobs:
            fields["n_probs"] = max(1, self.top_logprobs or 0)
        return fields

    def _prompt_fields(self, defaults: PromptDefaults) -> Json:
        prompt = self.prompt or ""
        if self.raw:
            if self.template or self.system or self.context:
                message = "raw mode does not support template, system, or context."
                raise Refusal("invalid_request", message)
            return {"prompt": prompt}
        template = self.template or defaults.template
        if self.suffix and ollama_prompts.fills_gaps(template):
            return ollama_prompts.for_gap(template, prompt, self.suffix)
        if self.suffix:
            return {"input_prefix": prompt, "input_suffix": self.suffix}
        turns = [(said.role, said.content) for said in self.history()]
        if turns[0][0] == "system":
            turns[1:1] = defaults.messages
        else:
            turns[:0] = [("system", defaults.system)] * bool(defaults.system) + [*defaults.messages]
        return {"prompt": ollama_prompts.for_chat(template, turns, self.think)}

    def _common(self, traits: Traits) -> Json:
        fields: Json = {"model": self.model, "stream": self.stream is not False}
        for name, given in (self.options or {}).items():
            if name not in OPTIONS or given is None:
                continue
            value = _option(name, given)
            if value is not None:
                fields[OPTIONS[name]] = value
            elif name == "num_predict" and traits.defaults.manifest:
                fields["max_tokens"] = LARGEST_COUNT  # -1 would mean the Modelfile's limit
        return fields

    def _schema(self) -> Json | None:
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise Refusal("invalid_request", '`format` must be "json" or a JSON schema.')
        return {"type": "object"} if self.format == "json" else self.format or None  # type: ignore[return-value]


def _option(name: str, given: Any) -> Any:
    """Its value for llama-server, which would take one of the wrong type for none."""
    try:
        if name == "stop":
            return msgspec.convert(given, str | list[str])
        return as_llama_takes_it(name, msgspec.convert(given, int | float))
    except msgspec.ValidationError as error:
        raise Refusal("invalid_request", f"The option `{name}` is wrong: {error}.") from None


def _tool(tool: Any) -> Any:
    """With the parts that Ollama lets a client leave out."""
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    function = function | {"description": function.get("description") or ""}
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function"} | tool | {"function": function}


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
    return ollama_media.chat_content(message.content or "", message.images)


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
