"""The APIs that swapper relays, and the shape that an error takes in each."""

import math
from typing import Any, Literal

import msgspec
from starlette.responses import Response

from swapper.api.dialects import sse
from swapper.errors import Refusal

Dialect = Literal["chat", "completions", "responses", "messages", "native", "infill", "other"]

GENERATING: dict[str, Dialect] = {
    "/v1/chat/completions": "chat",
    "/chat/completions": "chat",
    "/api/chat": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/responses": "responses",
    "/v1/messages": "messages",
    "/messages": "messages",
    "/completion": "native",
    "/completions": "native",
    "/infill": "infill",
}

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


def dialect_of(path: str) -> Dialect:
    return GENERATING.get(path, "other")


def _is_anthropic(path: str) -> bool:
    return path.endswith(("/messages", "/messages/count_tokens"))


def error_body(path: str, status: int, code: str, message: str) -> dict[str, Any]:
    if _is_anthropic(path):
        kinds, fault = _ERROR_TYPES | _ANTHROPIC_ERROR_TYPES, "api_error"
    else:
        kinds, fault = _ERROR_TYPES, "server_error"
    kind = kinds.get(status, "invalid_request_error" if status < 500 else fault)
    error = {"message": message, "type": kind, "code": code}
    if _is_anthropic(path):
        return {"type": "error", "error": error}
    return {"error": error | {"param": None}}


def error_event(path: str, status: int, code: str, message: str) -> bytes:
    body = error_body(path, status, code, message)
    if _is_anthropic(path):
        return sse.named(body)
    if dialect_of(path) != "responses":
        return sse.event(body)
    # OpenAI's SDKs raise on the first, by its `error` field; Codex reads only the second.
    failed = {"object": "response", "status": "failed", "output": [], **body}
    first = sse.named({"type": "error", "code": code, "message": message, **body})
    return first + sse.named({"type": "response.failed", "response": failed})


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(path: str, refusal: Refusal) -> Response:
    body = error_body(path, refusal.status, refusal.code, refusal.message)
    response = json_response(body, refusal.status)
    if refusal.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(refusal.retry_after))
    if refusal.code == "queue_full":  # an idle connection would keep its descriptor
        response.headers["connection"] = "close"
    if refusal.status == 401:
        response.headers["www-authenticate"] = 'Basic realm="swapper"'
    return response
