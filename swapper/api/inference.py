"""The routes that are relayed to the model that the request names."""

import contextlib
import secrets

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api import anthropic, stickiness
from swapper.api.body import Body
from swapper.api.context import context_of, owner_of, runtime_of
from swapper.api.dialects import dialect_of, json_response
from swapper.api.endpoint import Relaying
from swapper.api.filters import apply_filters
from swapper.api.payloads import Form, read_payload
from swapper.api.relay import Relay
from swapper.api.upstream import Outbound
from swapper.backends.identity import digest
from swapper.config.types import Model, PeerModel
from swapper.runtime.calls import Call
from swapper.runtime.errors import not_loaded

_VERSIONED = (
    "chat/completions",
    "completions",
    "responses",
    "messages",
    "messages/count_tokens",
    "embeddings",
    "rerank",
    "reranking",
)
POST_PATHS = (
    *(f"/{prefix}/{path}" for prefix in ("v1", "v") for path in _VERSIONED),
    "/completion",
    "/infill",
    "/rerank",
    "/reranking",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/voices",
    "/v1/images/generations",
    "/v1/images/edits",
    "/sdapi/v1/txt2img",
    "/sdapi/v1/img2img",
    "/audioapi/v1/tasks/run",
)
GET_PATHS = ("/props", "/v1/audio/voices", "/sdapi/v1/loras")


def server_path(path: str) -> str:
    """/v/ is for servers whose `proxy` already ends in their version."""
    return path[2:] if path.startswith("/v/") else path.removeprefix("/audioapi")


async def infer(request: Request, cleanup: contextlib.AsyncExitStack) -> ASGIApp:
    path = server_path(request.scope["path"])
    payload, asked = await read_payload(request, cleanup, must_be_json=dialect_of(path) != "other")
    outbound = Outbound.of(request, path, payload)
    name, target = await _resolve(request, outbound, asked)
    if isinstance(target, PeerModel):
        filters, model_name = target.peer.filters, target.name
    else:
        filters, model_name = target.filters, target.use_model_name or name * (name != asked)
    if isinstance(payload, Body):
        outbound.body = apply_filters(payload, filters, name, model_name)
    elif isinstance(payload, Form):
        payload.model = model_name
    return relay(request, outbound, target, is_poll=path == "/props")


async def _resolve(
    request: Request, outbound: Outbound, asked: str | None
) -> tuple[str, Model | PeerModel]:
    context = context_of(request)
    name = context.names.pinned(asked)
    if selector := context.runtime.config.selectors.get(name):
        key, is_new = _conversation_key(request, outbound)
        name = context.names.choose(name, selector, stickiness.tag_of(request), key, is_new)
    if not context.runtime.config.destination(name):
        await context.reloader.look_for_models()
    if target := context.runtime.config.destination(name):
        return name, target
    raise context.names.unknown(name)


def _conversation_key(request: Request, outbound: Outbound) -> tuple[str | None, bool]:
    """What the conversation's turns have in common, and whether this is its first."""
    if session := stickiness.session_of(request):
        return digest(owner_of(request), session), False
    if outbound.dialect == "other" or not isinstance(body := outbound.body, Body):
        return None, True
    body = anthropic.as_chat(body) if outbound.dialect == "messages" else body
    prompt = stickiness.read_conversation(request, outbound.dialect, body, None).prompt
    return digest(owner_of(request), prompt.text[: prompt.opening_end]), not prompt.has_history


def relay(
    request: Request, outbound: Outbound, target: Model | PeerModel, *, is_poll: bool = False
) -> ASGIApp:
    """A poll neither loads the model nor keeps it loaded."""
    runtime, body = runtime_of(request), outbound.body
    call = Call(target.id, outbound.path, owner_of(request))
    if isinstance(target, PeerModel):
        return Relay(runtime, call, outbound, target)
    if is_poll and not runtime.serving(target.id):
        if outbound.path == "/props" and (profile := runtime.histories[target.id].profile):
            return json_response(profile.props)
        raise not_loaded(target.id)
    if outbound.dialect != "other" and isinstance(body, Body):
        session = stickiness.session_of(request)
        if session is None and runtime.config.session_cookie:
            session = secrets.token_urlsafe(16)
            cookie = f"{stickiness.SESSION_COOKIE}={session}; Path=/; HttpOnly; SameSite=Lax"
            outbound.reply_headers.append((b"set-cookie", cookie.encode()))
        if outbound.dialect == "messages":
            body = outbound.chat = anthropic.as_chat(body)
        call.conversation = stickiness.read_conversation(request, outbound.dialect, body, session)
    return Relay(runtime, call, outbound, target, is_poll=is_poll)


routes = [
    Route(path, Relaying(infer), methods=[method])
    for method, paths in (("POST", POST_PATHS), ("GET", GET_PATHS))
    for path in paths
]
