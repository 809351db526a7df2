"""The routes that are relayed to the model that the request names."""

import contextlib
import secrets
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import context_of, owner_of, runtime_of, token_of
from swapper.api.dialects import anthropic, conversation
from swapper.api.dialects.base import dialect_of, json_response
from swapper.api.dialects.body import Body
from swapper.api.guards.access import without_keys
from swapper.api.relay.endpoint import Relaying
from swapper.api.relay.exchange import Outbound
from swapper.api.relay.filters import apply_filters
from swapper.api.relay.forwarding import ClusterRelay, Onward
from swapper.api.relay.payloads import Form, read_payload
from swapper.api.relay.relay import Relay
from swapper.cluster.overview import remote_models
from swapper.config.types import Model, PeerModel
from swapper.errors import not_loaded, unknown
from swapper.runtime import Call
from swapper.system.hashing import digest

CONTROL_PATH = "/v1/chat/completions/control"  # acts on a running reply, so it never waits
POLL_PATHS = ("/props", CONTROL_PATH)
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
    CONTROL_PATH,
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
    context, given = context_of(request), token_of(request)
    path = server_path(request.scope["path"])
    payload, asked = await read_payload(request, cleanup, must_be_json=dialect_of(path) != "other")
    outbound = Outbound.of(request, path, payload)
    name = given.model if given else _select(request, outbound, asked)
    target, node = context.runtime.config.destination(name), context.node
    if not target:
        await context.reloader.look_for_models()
        target = context.runtime.config.destination(name)
    elsewhere = node.model_named(name) if node and not given else None
    if elsewhere and not context.runtime.config.destination(name, patterns=False):
        target = context.runtime.config.models.get(elsewhere) or Model(id=elsewhere)
    if target is None:
        raise unknown(
            "model", name, sorted({*context.names.listed(), *(remote_models(node) if node else ())})
        )

    local, is_poll = _filtered(outbound, target, name, renamed=name != asked), path in POLL_PATHS
    if node is None or isinstance(target, PeerModel) or is_poll:
        return relay(request, local, target, is_poll=is_poll)
    call = _call(request, local, target)
    as_sent = replace(outbound, path=request.scope["path"], headers=local.headers, chat=None)
    onward = None if given else Onward(as_sent, name)
    return ClusterRelay(context.runtime, node, call, local, onward)


def _filtered(
    outbound: Outbound, target: Model | PeerModel, name: str, *, renamed: bool
) -> Outbound:
    if isinstance(target, PeerModel):
        filters, model_name = target.peer.filters, target.name
    else:
        filters, model_name = target.filters, target.use_model_name or name * renamed
    if isinstance(body := outbound.body, Body):
        return replace(outbound, body=apply_filters(body, filters, name, model_name))
    return (
        replace(outbound, body=Form(body.parts, model_name)) if isinstance(body, Form) else outbound
    )


def _select(request: Request, outbound: Outbound, asked: str | None) -> str:
    """The name after the default, the active profile and any selector."""
    context = context_of(request)
    name = context.names.pinned(asked)
    if selector := context.runtime.config.selectors.get(name):
        key, is_new = _conversation_key(request, outbound)
        return context.names.choose(
            name, selector, conversation.tag_of(request.headers), key, is_new
        )
    return name


def _conversation_key(request: Request, outbound: Outbound) -> tuple[str | None, bool]:
    """What the conversation's turns have in common, and whether this is its first."""
    if session := conversation.session_of(request.headers):
        return digest(owner_of(request), session), False
    if outbound.dialect == "other" or not isinstance(body := outbound.body, Body):
        return None, True
    body = anthropic.as_chat(body) if outbound.dialect == "messages" else body
    prompt = conversation.read_conversation(request.headers, outbound.dialect, body).prompt
    return digest(owner_of(request), prompt.text[: prompt.opening_end]), not prompt.has_history


def relay(
    request: Request, outbound: Outbound, target: Model | PeerModel, *, is_poll: bool = False
) -> ASGIApp:
    """A poll neither loads the model nor keeps it loaded."""
    runtime = runtime_of(request)
    if isinstance(target, PeerModel):
        outbound.headers = without_keys(outbound.headers, runtime.config.api_keys)
        return Relay(runtime, Call(target.id, outbound.path, owner_of(request)), outbound, target)
    if is_poll and not (model := runtime.view.model(target.id)).is_serving:
        if outbound.path == "/props" and model.capabilities:
            return json_response(model.capabilities.props)
        raise not_loaded(target.id)
    return Relay(runtime, _call(request, outbound, target), outbound, target, is_poll=is_poll)


def _call(request: Request, outbound: Outbound, model: Model) -> Call:
    if outbound.dialect == "other" or not isinstance(body := outbound.body, Body):
        return Call(model.id, outbound.path, owner_of(request))
    hands_out = runtime_of(request).config.session_cookie and not token_of(request)
    if hands_out and not conversation.session_of(request.headers):
        session = secrets.token_urlsafe(16)
        cookie = f"{conversation.SESSION_COOKIE}={session}; Path=/; HttpOnly; SameSite=Lax"
        outbound.reply_headers.append((b"set-cookie", cookie.encode()))
        outbound.headers = [(b"x-swapper-session", session.encode()), *outbound.headers]
    if outbound.dialect == "messages":
        body = outbound.chat = anthropic.as_chat(body)
    asks = conversation.read_conversation(
        Headers(raw=list(outbound.headers)), outbound.dialect, body
    )
    return Call(model.id, outbound.path, owner_of(request), asks)


routes = [
    Route(path, Relaying(infer), methods=[method])
    for method, paths in (("POST", POST_PATHS), ("GET", GET_PATHS))
    for path in paths
]
