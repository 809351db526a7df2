"""OpenAI's APIs, where they differ from the plain dialect."""

import json
import secrets
from collections.abc import Container
from typing import Any

from swapper.api.dialects import sse
from swapper.api.dialects.base import Dialect, Json, examples
from swapper.api.dialects.body import Body
from swapper.config.sections import PromptDefaults
from swapper.engines.capabilities import CONTINUE_FINAL_MESSAGE
from swapper.engines.message_order import SYSTEM_ROLES, Order, joined

_WAITING: Json = {"object": "response", "status": "in_progress", "output": []}
_CODES = {"exceed_context_size_error": "context_length_exceeded"}  # at which Codex compacts


class Chat(Dialect):
    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        if not (roles := self.roles(body)):
            return body
        messages = body.get("messages")
        has_own = roles[0] in SYSTEM_ROLES
        system = [{"role": "system", "content": defaults.system}] if defaults.system else []
        messages = [
            *(messages[:1] if has_own else system),
            *examples(defaults),
            *messages[has_own:],
        ]
        stop = {"stop": list(defaults.stop)} if defaults.stop and body.get("stop") is None else {}
        return Body({**body.fields, "messages": messages, **stop})

    def roles(self, body: Body) -> list[Any]:
        return body.roles("messages")

    def joined(self, body: Body, refused: Container[Order]) -> Body:
        return Body(body.fields | {"messages": joined(body.get("messages"), refused, "text")})

    def _ends_before_reply(self, body: Body) -> bool:
        return self.roles(body)[-1:] not in ([], ["assistant"])

    def continued(self, body: Body, reasoning: str, text: str) -> Body:
        begun = {"role": "assistant", "content": text, "reasoning_content": reasoning}
        messages = [*body.get("messages"), begun]
        return Body({**body.fields, "messages": messages, **CONTINUE_FINAL_MESSAGE})

    def server_error_event(self, error: Json, user_agent: bytes) -> bytes:
        """In a stream, opencode compacts only at an error whose message is this, as JSON."""
        if user_agent.startswith(b"opencode/") and (code := _CODES.get(str(error.get("type")))):
            event = {"type": "error", "error": {"code": code, "message": error["message"]}}
            error = error | {"message": json.dumps(event)}
        return super().server_error_event(error, user_agent)

    def progress(self, model: str, text: str, now: float) -> bytes:
        """As the reply's reasoning, which is how llama-swap shows it."""
        choice = {"index": 0, "delta": {"reasoning_content": text}, "finish_reason": None}
        chunk = {"id": "chatcmpl-waiting", "object": "chat.completion.chunk", "model": model}
        return sse.event(chunk | {"created": int(now), "choices": [choice]})


class Responses(Dialect):
    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        fields = dict(super().with_defaults(body, defaults).fields)
        items = _input_items(body)
        own_system = items[:1] if next(iter(body.roles("input")), None) in SYSTEM_ROLES else []
        if defaults.system and not own_system:
            fields.setdefault("instructions", defaults.system)
        if defaults.messages and items:
            shown = [{"type": "message", **message} for message in examples(defaults)]
            fields["input"] = [*own_system, *shown, *items[len(own_system) :]]
        return Body(fields)

    def roles(self, body: Body) -> list[Any]:
        roles = body.roles("input")
        return ["system", *roles] if roles and "instructions" in body.fields else roles

    def joined(self, body: Body, refused: Container[Order]) -> Body:
        """The server makes a system message of any `instructions`, even of none."""
        fields = dict(body.fields)
        items = body.get("input")
        if instructions := fields.pop("instructions", None) and body.get("instructions"):
            items = [{"role": "system", "content": instructions}, *items]
        return Body(fields | {"input": joined(items, refused, "input_text")})

    def _ends_before_reply(self, body: Body) -> bool:
        text = body.get("text")
        wanted = text.get("format") if isinstance(text, dict) else None
        return wanted in (None, {"type": "text"}) and body.roles("input")[-1:] != ["assistant"]

    def continued(self, body: Body, reasoning: str, text: str) -> Body:
        items = _input_items(body)
        if reasoning:
            content = [{"type": "reasoning_text", "text": reasoning}]
            items = [*items, {"type": "reasoning", "summary": [], "content": content}]
        if text:
            items = [*items, {"type": "message", "role": "assistant", "content": text}]
        return Body({**body.fields, "input": items, **CONTINUE_FINAL_MESSAGE})

    def keep_alive(self, reply_id: str) -> bytes:
        """Codex counts only events."""
        return sse.named({"type": "response.in_progress", "response": _WAITING | {"id": reply_id}})

    def first_keep_alive(self) -> tuple[bytes, str]:
        """OpenAI's SDKs want this event before any other, and the same id in all of them."""
        reply = _WAITING | {"id": (reply_id := f"resp_{secrets.token_hex(16)}")}
        return sse.named({"type": "response.created", "response": reply}), reply_id

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return _failure(self.error_body(status, code, message)["error"])

    def server_error_event(self, error: Json, user_agent: bytes) -> bytes:
        """Codex can't read a code that is a number."""
        code = str(code if isinstance(code := error.get("code"), str) else error.get("type"))
        return _failure(error | {"code": _CODES.get(code, code)})


def _input_items(body: Body) -> list[Any]:
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return given if isinstance(given, list) else []


def _failure(error: Json) -> bytes:
    """OpenAI's SDKs raise on the first event, by its `error` field; Codex reads only the second."""
    first = {"type": "error", "code": error["code"], "message": error["message"], "error": error}
    failed = {"object": "response", "status": "failed", "output": [], "error": error}
    return sse.named(first) + sse.named({"type": "response.failed", "response": failed})
