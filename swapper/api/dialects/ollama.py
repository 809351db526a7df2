"""Ollama's API. No model's server speaks it, so requests and replies are always translated."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from swapper.api.dialects import ollama_history, ollama_prompts
from swapper.api.dialects.base import Asked, Dialect, Json
from swapper.api.dialects.body import Body
from swapper.api.dialects.ollama_requests import TextRequest, Traits
from swapper.api.dialects.replies import Choice, Chunk, Message, ReplyReader

PREFIX = "/ollama"
CONTENT_TYPE = "application/x-ndjson"
_INLINE_THINKING = re.compile(r"\s*<think>(?P<thinking>.*?)(</think>(?P<content>.*))?", re.DOTALL)


def line(fields: Json) -> bytes:
    return msgspec.json.encode(fields) + b"\n"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


@dataclass(frozen=True)
class Ollama(Dialect):
    """Ollama's /api/chat, and the base of its other routes that generate text."""

    stream_type: str = CONTENT_TYPE
    traits: Traits = Traits()  # of the model that is to answer

    def as_chat(self, body: Body) -> Body:
        return Body(TextRequest.of(body).as_chat(self.traits))

    def wants_stream(self, body: Body) -> bool:
        return body.get("stream") is not False

    def said(self, content: str = "", **more: Any) -> Json:
        return {"message": {"role": "assistant", "content": content, **more}}

    def for_next_turn(self, request: Body, text: str, thinking: str) -> Json:
        """What a reply ends with, for its client to send back."""
        return {}

    def empty_reply(self, model: str, reason: str) -> Json:
        return _head(model) | self.said() | {"done": True, "done_reason": reason}

    def from_chat(self, reply: Chunk, asked: Asked) -> bytes:
        translator = _Translator(self, asked)
        text, more = translator.piece(_without_prefill(reply, asked.body))
        said = self.said(text, **more, **translator.tool_calls())
        return line(
            _head(translator.model) | said | translator.logprobs(reply) | translator.end(reply)
        )

    def from_chat_stream(self, asked: Asked) -> Callable[[Chunk], bytes]:
        translator = _Translator(self, asked)
        return lambda chunk: b"".join(map(line, translator.lines(chunk)))

    def keep_alive(self, reply_id: str) -> bytes:
        """Its clients fail at a blank line."""
        return line(_head("") | self.said() | {"done": False})

    def error_body(self, status: int, code: str, message: str) -> Json:
        return {"error": message}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return line({"error": message})

    def server_error_body(self, error: Json) -> Json:
        return {"error": str(error["message"])}


class Generate(Ollama):
    def as_chat(self, body: Body) -> Body:
        asked = TextRequest.of(body)
        if asked.raw or asked.suffix or asked.template:
            return Body(asked.as_completion(self.traits))
        return Body(asked.as_chat(self.traits))

    def server_path(self, body: Body) -> str:
        template = body.get("template") or self.traits.defaults.template
        if body.get("suffix") and not (body.get("raw") or ollama_prompts.fills_gaps(template)):
            return "/infill"
        if any(map(body.get, ("raw", "suffix", "template"))):
            return "/completion"
        return super().server_path(body)

    def for_next_turn(self, request: Body, text: str, thinking: str) -> Json:
        asked = TextRequest.of(request)
        if asked.raw:
            return {}
        reply = ollama_history.Said("assistant", text, thinking)
        return {"context": ollama_history.encode([*asked.history(), reply])}

    def said(self, content: str = "", **more: Any) -> Json:
        return {"response": content, **more}


def _without_prefill(reply: Chunk, request: Body) -> Chunk:
    """A whole reply of llama-server's starts with the assistant's message that it continues."""
    said = _choice(reply).message
    roles = request.roles("messages")
    if said is None or not roles or str(roles[-1]).lower() != "assistant":
        return reply
    given = request.get("messages")[-1]
    thinking = given.get("thinking") or ""
    content = given.get("content") or ""
    if said.reasoning_content and (inline := _INLINE_THINKING.fullmatch(content)):
        thinking = inline["thinking"]
        content = inline["content"] or ""
    rest = Message(
        content=_after(content, said.content or ""),
        reasoning_content=_after(thinking, said.reasoning_content or ""),
        tool_calls=said.tool_calls,
    )
    return replace(reply, choices=[replace(_choice(reply), message=rest)])


def _after(start: str, text: str) -> str:
    """A chat template may have trimmed the start."""
    forms = (start, start.lstrip(), start.rstrip(), start.strip())
    return next((text.removeprefix(form) for form in forms if text.startswith(form)), text)


def _head(model: str) -> Json:
    return {"model": model, "created_at": timestamp()}


def durations(asked: Asked) -> Json:
    total, waited = asked.seconds()
    return {"total_duration": int(total * 1e9), "load_duration": int(waited * 1e9)}


class _Translator:
    def __init__(self, dialect: Ollama, asked: Asked) -> None:
        self._dialect = dialect
        self._asked = asked
        self.model = asked.body.get("model") or ""
        self._calls: dict[int, list[str]] = {}  # an id and a name, then pieces of the arguments
        self._text: list[str] = []
        self._thinking: list[str] = []

    def lines(self, chunk: Chunk) -> Iterator[Json]:
        head = _head(self.model)
        said = self._dialect.said
        text, more = self.piece(chunk)
        if text or more:
            yield head | said(text, **more) | self.logprobs(chunk) | {"done": False}
        if chunk.stop or _choice(chunk).finish_reason:
            if calls := self.tool_calls():
                yield head | said(**calls) | {"done": False}
            yield head | said() | self.end(chunk)

    def piece(self, chunk: Chunk) -> tuple[str, Json]:
        choice = _choice(chunk)
        message = choice.delta or choice.message or Message(choice.text or chunk.content)
        for position, call in enumerate(message.tool_calls or ()):
            start = [call.id or "", call.function.name or ""]
            parts = self._calls.setdefault(position if call.index is None else call.index, start)
            parts.append(call.function.arguments or "")
        thinking = message.reasoning_content
        self._text.append(message.content or "")
        self._thinking.append(thinking or "")
        return message.content or "", {"thinking": thinking} if thinking else {}

    def tool_calls(self) -> Json:
        """They come whole, so one that the reply's limit has cut is left out."""
        calls = []
        for index, (id, name, *pieces) in enumerate(self._calls.values()):
            with contextlib.suppress(ValueError):
                arguments = msgspec.json.decode("".join(pieces) or "{}", type=dict[str, Any])
                calls.append(
                    {"id": id, "function": {"index": index, "name": name, "arguments": arguments}}
                )
        return {"tool_calls": calls} if calls else {}

    def logprobs(self, chunk: Chunk) -> Json:
        given = _choice(chunk).logprobs
        steps = given.get("content") if isinstance(given, dict) else chunk.completion_probabilities
        if not steps:
            return {}
        count = self._asked.body.integer("top_logprobs") or 0
        return {"logprobs": [_step(step, count) for step in steps]}

    def end(self, chunk: Chunk) -> Json:
        is_cut = _choice(chunk).finish_reason == "length" or chunk.stop_type == "limit"
        fields = {
            "done": True,
            "done_reason": "length" if is_cut else "stop",
            **durations(self._asked),
        }
        if usage := ReplyReader.usage_of(chunk):
            fields["prompt_eval_count"] = usage.reused + usage.evaluated
            fields["prompt_eval_duration"] = int((usage.prompt_seconds or 0) * 1e9)
            fields["eval_count"] = usage.generated
            fields["eval_duration"] = int((usage.reply_seconds or 0) * 1e9)
        said = "".join(self._text), "".join(self._thinking)
        return fields | self._dialect.for_next_turn(self._asked.body, *said)


def _step(step: Json, alternatives: int) -> Json:
    """A token with its probability, and so many of the likeliest ones."""
    fields: Json = {name: step[name] for name in ("token", "logprob", "bytes") if name in step}
    if likeliest := step.get("top_logprobs", ())[:alternatives]:
        fields["top_logprobs"] = [_step(other, 0) for other in likeliest]
    return fields


def _choice(chunk: Chunk) -> Choice:
    return chunk.choices[0] if chunk.choices else Choice()


GENERATING = {
    f"{PREFIX}/api/chat": Ollama(),
    f"{PREFIX}/api/generate": Generate(),
}
