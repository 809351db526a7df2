"""The APIs that clients speak. The inference routes are made from `DIALECTS`."""

import math
from typing import Any

import msgspec
from starlette.responses import Response

from swapper.api.dialects import ollama
from swapper.api.dialects.anthropic import Messages
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.openai import Chat, Responses
from swapper.errors import Refusal

CHAT = Chat(("/v1/chat/completions", "/chat/completions", "/api/chat"))
DIALECTS = [
    CHAT,
    Dialect(("/v1/completions",), "completion"),
    Responses(("/v1/responses", "/responses"), "responses", ("/responses/input_tokens",)),
    Messages(("/v1/messages", "/messages"), "chat", ("/messages/count_tokens",), pins_by_chat=True),
    Dialect(("/completion", "/completions"), "completion"),
    Dialect(("/infill",), "infill"),
]


def dialect_of(path: str) -> Dialect | None:
    """None for a path that generates no text."""
    return next((dialect for dialect in DIALECTS if path in dialect.paths), None)


def api_of(path: str) -> Dialect:
    """Whose requests and errors a path has, with any prefix."""
    if path.startswith(f"{ollama.PREFIX}/"):
        return ollama.Ollama()
    return next((d for d in DIALECTS if path.endswith(d.paths + d.other_paths)), CHAT)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(path: str, refusal: Refusal) -> Response:
    body = api_of(path).error_body(refusal.status, refusal.code, refusal.message)
    response = json_response(body, refusal.status)
    if refusal.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(refusal.retry_after))
    if refusal.code == "queue_full":  # an idle connection would keep its descriptor
        response.headers["connection"] = "close"
    if refusal.status == 401:
        response.headers["www-authenticate"] = 'Basic realm="swapper"'
    return response
