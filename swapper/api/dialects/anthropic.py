"""Anthropic's Messages API, and the same as a chat request.

llama-server translates this API itself, and gets swapper's own fields in `extra_params`. Older
builds drop those, and pick any idle slot, whoever's cache it holds. They are sent the chat request
that they would have made, and the reply is turned back. Contract tests hold both ways to a bare
server.
"""

import re
from collections.abc import Callable, Container, Iterator
from typing import Any

import msgspec

from swapper.api.dialects import sse
from swapper.api.dialects.base import ERROR_TYPES, Asked, Dialect, Json, examples
from swapper.api.dialects.body import Body
from swapper.api.dialects.replies import Chunk, Message, Timings
from swapper.config.sections import PromptDefaults
from swapper.engines.capabilities import CONTINUE_FINAL_MESSAGE, Fields
from swapper.engines.message_order import Order, joined
from swapper.errors import Refusal

_OWN_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_ERROR_TYPES = ERROR_TYPES | _OWN_ERROR_TYPES
_KEPT_FIELDS = ("model", "temperature", "top_p", "top_k", "stream", "chat_template_kwargs")
_OWN_FIELDS = ("id_slot", "cache_prompt", "lora")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}
# Claude Code puts a stamp that changes with every request at the very start of its prompt.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:.{0,500}?cch=).{5};", re.DOTALL)


class Messages(Dialect):
    def as_chat(self, body: Body) -> Body:
        try:
            extra = body.get("extra_params")
            return Body(_chat_fields(body) | (extra if isinstance(extra, dict) else {}))
        except (AttributeError, TypeError):
            wanted = "`messages` must be a list of objects with blocks"
            raise Refusal("invalid_request", f"This is not a Messages request: {wanted}.") from None

    def from_chat(self, reply: Chunk, asked: Asked) -> bytes:
        return _as_message(reply)

    def from_chat_stream(self, asked: Asked) -> Callable[[Chunk], bytes]:
        return _StreamTranslator().translate

    def with_fields(self, body: Body, fields: Fields) -> bytes:
        extra = body.get("extra_params")
        own = {name: body.fields[name] for name in _OWN_FIELDS if name in body.fields}
        merged = {**own, **(extra if isinstance(extra, dict) else {}), **fields}
        return body.encode({"extra_params": merged} if merged else {})

    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        fields = dict(body.fields)
        if defaults.system:
            fields.setdefault("system", defaults.system)
        if defaults.stop:
            fields.setdefault("stop_sequences", list(defaults.stop))
        if defaults.messages and self.roles(body):
            fields["messages"] = [*examples(defaults), *body.get("messages")]
        return Body(fields)

    def roles(self, body: Body) -> list[Any]:
        roles = body.roles("messages")
        return ["system", *roles] if roles and "system" in body.fields else roles

    def joined(self, body: Body, refused: Container[Order]) -> Body:
        first = {"role": "system", "content": body.get("system") or ""}
        first, *messages = joined([first, *body.get("messages")], refused, "text")
        system = {"system": first["content"]} if first["content"] else {}
        return Body({**body.fields, **system, "messages": messages})

    def continued(self, body: Body, reasoning: str, text: str) -> Body:
        blocks = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
        blocks += [{"type": "text", "text": text}] if text else []
        messages = [*body.get("messages"), {"role": "assistant", "content": blocks}]
        extra = extra if isinstance(extra := body.get("extra_params"), dict) else {}
        extra = {**extra, **CONTINUE_FINAL_MESSAGE}
        return Body(body.fields | {"messages": messages, "extra_params": extra})

    def keep_alive(self, reply_id: str) -> bytes:
        return sse.named({"type": "ping"})

    def error_body(self, status: int, code: str, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"message": message, "type": kind, "code": code}}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return sse.named(self.error_body(status, code, message))

    def server_error_event(self, error: Json, user_agent: bytes) -> bytes:
        return sse.named({"type": "error", "error": error})


def _chat_fields(body: Body) -> Json:
    chat = {name: body.fields[name] for name in _KEPT_FIELDS + _OWN_FIELDS if name in body.fields}
    chat["max_tokens"] = body.fields.get("max_tokens", 4096)
    chat["timings_per_token"] = True  # message_start reports the prompt's counts
    chat["messages"] = [turned for message in body.get("messages") for turned in _turn(message)]
    if (system := body.get("system")) is not None:
        texts = [system] if isinstance(system, str) else _texts(system)
        content = "".join(_STAMP.sub(r"\1fffff;", text) for text in texts)
        chat["messages"].insert(0, {"role": "system", "content": content})
    if tools := body.get("tools"):
        chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
    if choice := _TOOL_CHOICES.get((body.get("tool_choice") or {}).get("type", "")):
        chat["tool_choice"] = choice
    if "stop_sequences" in body.fields:
        chat["stop"] = body.fields["stop_sequences"]
    if (thinking := body.get("thinking") or {}).get("type") == "enabled":
        chat["thinking_budget_tokens"] = thinking.get("budget_tokens", 10000)
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _function(tool: Json) -> Json:
    return {
        "name": tool.get("name", ""),
        "description": tool.get("description", ""),
        "parameters": tool.get("input_schema", {}),
    }


def _of_type(blocks: list[Json], kind: str) -> list[Json]:
    return [block for block in blocks if block.get("type") == kind]


def _texts(blocks: list[Json]) -> list[str]:
    return [block.get("text", "") for block in _of_type(blocks, "text")]


def _parts(blocks: list[Json]) -> Iterator[Json]:
    for block in blocks:
        if block.get("type") == "text":
            yield {"type": "text", "text": block.get("text", "")}
        elif block.get("type") == "image":
            source = block.get("source", {})
            inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data')}"
            yield {"type": "image_url", "image_url": {"url": source.get("url", inline)}}


def _turn(message: Json) -> Iterator[Json]:
    blocks = message.get("content")
    if not isinstance(blocks, list):
        if blocks is not None or message.get("role") != "assistant":
            yield message
        return
    turn: Json = {"role": message.get("role"), "content": list(_parts(blocks)) or ""}
    if calls := _of_type(blocks, "tool_use"):
        turn["tool_calls"] = [_tool_call(call) for call in calls]
    if reasoning := "".join(block.get("thinking", "") for block in _of_type(blocks, "thinking")):
        turn["reasoning_content"] = reasoning
    if turn["content"] or calls or reasoning:
        yield turn
    for result in _of_type(blocks, "tool_result"):
        content = result.get("content") or ""
        if isinstance(content, list):
            has_images = _of_type(content, "image")
            content = list(_parts(content)) if has_images else "".join(_texts(content))
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id", ""), "content": content}


def _tool_call(block: Json) -> Json:
    arguments = msgspec.json.encode(block.get("input", {})).decode()
    function = {"name": block.get("name", ""), "arguments": arguments}
    return {"id": block.get("id", ""), "type": "function", "function": function}


def _envelope(chunk: Chunk, timings: Timings, content: list[Json], stop: str | None) -> Json:
    return {
        "id": chunk.id,
        "type": "message",
        "role": "assistant",
        "content": content,
        "model": chunk.model,
        "stop_reason": stop,
        "stop_sequence": None,
        "usage": {
            "cache_read_input_tokens": timings.cache_n,
            "input_tokens": timings.prompt_n,
            "output_tokens": timings.predicted_n if stop else 0,
        },
    }


def _stop_reason(finish_reason: str | None) -> str:
    return _STOP_REASONS.get(finish_reason or "", "max_tokens")


def _as_message(chunk: Chunk) -> bytes:
    choice = chunk.choices[0]
    message = choice.message or Message()
    blocks: list[Json] = []
    if message.reasoning_content:
        blocks.append({"type": "thinking", "thinking": message.reasoning_content, "signature": ""})
    if message.content:
        blocks.append({"type": "text", "text": message.content})
    for call in message.tool_calls or ():
        try:
            arguments = msgspec.json.decode(call.function.arguments or "{}")
        except ValueError:  # the reply ran out of tokens in mid-call
            arguments = {}
        name = call.function.name
        blocks.append({"type": "tool_use", "id": call.id, "name": name, "input": arguments})
    stop = _stop_reason(choice.finish_reason)
    return msgspec.json.encode(_envelope(chunk, chunk.timings or Timings(), blocks, stop))


class _StreamTranslator:
    def __init__(self) -> None:
        self._started = False
        self._open: str | int | None = None  # thinking, text, or a tool call's index
        self._index = -1

    def translate(self, chunk: Chunk) -> bytes:
        return b"".join(map(sse.named, self._events(chunk)))

    def _events(self, chunk: Chunk) -> Iterator[Json]:
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        timings = chunk.timings or Timings()
        delta = choice.delta or Message()
        if delta == Message() and not (chunk.timings or choice.finish_reason):
            return  # the opening chunk, which has no counts yet
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": _envelope(chunk, timings, [], None)}
        if delta.reasoning_content:
            yield from self._enter("thinking", {"type": "thinking", "thinking": ""})
            yield self._delta("thinking_delta", thinking=delta.reasoning_content)
        if delta.content:
            yield from self._enter("text", {"type": "text", "text": ""})
            yield self._delta("text_delta", text=delta.content)
        for call in delta.tool_calls or ():
            name = call.function.name
            block: Json = {"type": "tool_use", "id": call.id, "name": name, "input": {}}
            yield from self._enter(call.index or 0, block)
            if call.function.arguments:
                yield self._delta("input_json_delta", partial_json=call.function.arguments)
        if choice.finish_reason:
            yield from self._close()
            ending = {"stop_reason": _stop_reason(choice.finish_reason), "stop_sequence": None}
            usage = {"output_tokens": timings.predicted_n}
            yield {"type": "message_delta", "delta": ending, "usage": usage}
            yield {"type": "message_stop"}

    def _enter(self, which: str | int, block: Json) -> Iterator[Json]:
        if which != self._open:
            yield from self._close()
            self._open = which
            self._index = self._index + 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature="")
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}
