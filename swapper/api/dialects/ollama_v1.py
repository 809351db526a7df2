"""Where the routes under Ollama's own /v1 differ from OpenAI's, as llama-server has them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import count

import msgspec

from swapper.api.dialects import ollama_prompts, sse
from swapper.api.dialects.base import Dialect, Json
from swapper.api.dialects.body import Body
from swapper.api.dialects.openai import Chat, Responses
from swapper.config.sections import PromptDefaults
from swapper.errors import Refusal

# Inside a text the quotes would be escaped, so only the field itself can match.
_REASONING = re.compile(rb'"reasoning_content": ?("(?:[^"\\]++|\\.)*+")')
_OUTCOME: Json = {"error": None, "incomplete_details": None, "completed_at": None, "store": False}
_SETTINGS: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "reasoning", "prompt_cache_key")),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls", "safety_identifier")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("temperature", "top_p"), 1),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
    "text": {"format": {"type": "text"}},
    "background": False,
    "service_tier": "default",
    "metadata": {},
}


class _Chat(Chat):
    def shown(self, data: bytes) -> bytes:
        """Ollama's clients look for `reasoning`, and for an index in each tool call."""
        if data.startswith(b"{") and b'"tool_calls":[' in data:
            reply = _decoded(data)
            for choice in reply.get("choices", ()):
                for index, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
                    call.setdefault("index", index)
            data = msgspec.json.encode(reply) if reply else data
        return _REASONING.sub(rb'\g<0>,"reasoning":\1', data)


class _Completions(Dialect):
    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        """llama-server takes no `suffix`, so the model's template makes the prompt of it."""
        body = super().with_defaults(body, defaults)
        before = body.get("prompt")
        after = body.get("suffix")
        is_gap = isinstance(before, str) and isinstance(after, str) and after
        if not (is_gap and ollama_prompts.fills_gaps(defaults.template)):
            return body
        rest = {name: value for name, value in body.fields.items() if name != "suffix"}
        return Body(rest | ollama_prompts.for_gap(defaults.template, before, after))


@dataclass(frozen=True)
class _Responses(Responses):
    """It serves one request. Strict clients require the fields that it adds."""

    settings: Json = field(default_factory=dict)  # of the request
    numbers: Iterator[int] = field(default_factory=count)

    def shown(self, data: bytes) -> bytes:
        if data.startswith((b"event:", b"data:")):
            return b"".join(map(self._event, sse.split(data)))
        reply = _decoded(data)
        is_response = reply.get("object") == "response"
        return msgspec.json.encode(self._response(reply)) if is_response else data

    def _event(self, event: bytes) -> bytes:
        said = _decoded(b"".join(sse.payloads(event)))
        if not isinstance(said.get("type"), str):
            return event
        said.setdefault("sequence_number", next(self.numbers))
        if said["type"].startswith("response.output_text."):
            said.setdefault("logprobs", [])
        if isinstance(said.get("response"), dict):
            said["response"] = self._response(said["response"])
        return sse.named(said)

    def _response(self, response: Json) -> Json:
        if isinstance(usage := response.get("usage"), dict):
            usage.setdefault("output_tokens_details", {"reasoning_tokens": 0})  # as in Ollama
            response.setdefault("completed_at", response.get("created_at"))
        return self.settings | response


def _decoded(data: bytes) -> Json:
    """Empty for anything but a JSON object."""
    try:
        return msgspec.json.decode(data, type=Json)
    except ValueError:
        return {}


def translated(dialect: Dialect, body: Body) -> tuple[Dialect, Body]:
    """The dialect that answers as Ollama does, and the request as OpenAI has it. Raises Refusal."""
    shape = {part.name: getattr(dialect, part.name) for part in fields(Dialect)}
    match dialect.paths[0]:
        case "/v1/chat/completions":
            return _Chat(**shape), _as_openai(body)
        case "/v1/completions":
            return _Completions(**shape), body
        case "/v1/responses":
            given = {name: body.get(name) for name in _SETTINGS if body.get(name) is not None}
            return _Responses(**shape, settings=_OUTCOME | _SETTINGS | given), body
    return dialect, body


def _as_openai(body: Body) -> Body:
    """A chat request, with the thinking and its level under the names that llama-server reads."""
    roles = body.roles("messages")
    if not roles and body.get("messages") == []:
        raise Refusal("invalid_request", "`messages` is empty. Send at least one.")
    changes: Json = {}
    reasoning = body.get("reasoning")
    effort = (
        reasoning.get("effort") if isinstance(reasoning, dict) else body.get("reasoning_effort")
    )
    if effort:
        changes["reasoning_effort"] = effort
    if effort == "none" and "chat_template_kwargs" not in body.fields:
        changes["chat_template_kwargs"] = {"enable_thinking": False}
    if "assistant" in roles:
        messages = body.get("messages")
        for message in messages:
            if isinstance(message.get("reasoning"), str):
                message.setdefault("reasoning_content", message["reasoning"])
                changes["messages"] = messages
    return Body(body.fields | changes) if changes else body
