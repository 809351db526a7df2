"""The routes that are relayed to the model that the request names."""

import os
import secrets
from dataclasses import replace

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import Context, context_of, permitted_name, runtime_of
from swapper.api.dialects import DIALECTS, cache_options, dialect_of, json_response
from swapper.api.dialects.body import Body
from swapper.api.guards.limits import off_loop
from swapper.api.guards.prefixes import is_for_ollama
from swapper.api.guards.roles import caller_of, check_is_admin, open_to, token_of
from swapper.api.relay.cluster_relay import ClusterRelay, Forwarded
from swapper.api.relay.filters import apply_filters
from swapper.api.relay.outbound import Outbound, for_peer
from swapper.api.relay.payloads import Form, read_payload
from swapper.api.relay.relay import Relay
from swapper.api.routes import ollama_v1
from swapper.cluster.overview import remote_models
from swapper.config.sections import PromptDefaults
from swapper.config.types import Model, PeerModel
from swapper.errors import not_loaded
from swapper.runtime import Call, Runtime
from swapper.system.hashing import digest

CONTROL_PATH = "/v1/chat/completions/control"  # acts on a running reply, so it never waits
POLL_PATHS = ("/props", CONTROL_PATH)
FEWEST_BYTES_PER_TOKEN = 3  # in ordinary text and code
_GENERATING = [dialect.paths[0] for dialect in DIALECTS]
# The rest of those that llama.cpp's router relays by the body's `model`.
_LLAMA_PATHS = (
    *("/chat/completions", "/completions", "/responses", "/embedding", "/embeddings"),
    *("/tokenize", "/detokenize", "/apply-template", "/v1/systemone"),
    *(f"{v}/{api}/input_tokens" for v in ("", "/v1") for api in ("chat/completions", "responses")),
    *("/tts", "/audio/speech", "/audio/transcriptions"),
)
_VOICES = "/v1/audio/voices"
_VERSIONED = ["/v1/messages/count_tokens", "/v1/embeddings", "/v1/rerank", "/v1/reranking"]
POST_PATHS = (
    *_GENERATING,
    *_VERSIONED,
    *_LLAMA_PATHS,
    *(f"/v{path[3:]}" for path in _GENERATING + _VERSIONED if path.startswith("/v1/")),
    *(CONTROL_PATH, "/rerank", "/reranking", "/v2/rerank", "/audioapi/v1/tasks/run"),
    *("/v1/audio/speech", "/v1/audio/transcriptions", _VOICES),
    *("/v1/images/generations", "/v1/images/edits", "/sdapi/v1/txt2img", "/sdapi/v1/img2img"),
)
GET_PATHS = (_VOICES, "/sdapi/v1/loras")


def server_path(path: str) -> str:
    """/v/ is for servers whose `proxy` already ends in their version."""
    return path[2:] if path.startswith("/v/") else path.removeprefix("/audioapi")


# A voice that one key uploads would be there for all.
USERS_POST_PATHS = frozenset(map(server_path, POST_PATHS)) - {_VOICES}


@open_to("user", "node")
async def infer(request: Request) -> ASGIApp:
    path = server_path(request.scope["path"])
    if request.method == "POST" and path not in USERS_POST_PATHS:
        check_is_admin(request)
    payload, asked = await read_payload(request, must_be_json=bool(dialect_of(path)))
    outbound = Outbound.of(request, path, payload)
    if is_for_ollama(request):
        outbound = await ollama_v1.adapted(request, outbound)
    name, target = await find_target(request, outbound, asked)
    asks_for_voices = request.method == "GET" and path == _VOICES
    if asks_for_voices and isinstance(target, Model) and target.capabilities.voices:
        return json_response({"model": target.id, "voices": target.capabilities.voices})
    return await relay_anywhere(request, outbound, asked, name, target)


async def find_target(
    request: Request, outbound: Outbound, asked: str | None
) -> tuple[str, Model | PeerModel]:
    """The model that is to answer, after the name that leads to it. Raises Refusal."""
    context = context_of(request)
    given = token_of(request)  # by another node, which has chosen the model
    name = given.model if given else await _select(request, outbound, asked)
    target = context.runtime.config.destination(name)
    node = context.node
    if not target or await _has_lost_its_file(context, target):
        await context.runtime.peers.until_asked()
        await context.reloader.look_for_models()
        if not given:  # the name may lead elsewhere now
            name = await _select(request, outbound, asked)
        if is_for_ollama(request):
            name = context.names.as_in_ollama(name)
        target = context.runtime.config.destination(name)
    elsewhere = node.model_named(name) if node and not given else None
    if elsewhere and not context.runtime.config.destination(name, patterns=False):
        target = context.runtime.config.models.get(elsewhere) or Model(id=elsewhere)
    if target is None:
        raise context.names.unknown(name, remote_models(node) if node else ())
    if name not in (caller_of(request).models or ()):  # it may have led to another node's model
        context.names.check(caller_of(request), target.id, is_id=True)
    return name, target


async def _has_lost_its_file(context: Context, target: Model | PeerModel) -> bool:
    file = target.found_at if isinstance(target, Model) else None
    if file is None or context.runtime.view.model(target.id).state not in ("stopped", "failed"):
        return False
    return not await run_sync(os.access, file, os.R_OK)


async def relay_anywhere(
    request: Request, outbound: Outbound, asked: str | None, name: str, target: Model | PeerModel
) -> ASGIApp:
    """The response that relays the request: to a model here, to a peer or to another node."""
    context = context_of(request)
    local = await off_loop(request, _filtered, outbound, target, name, asked)
    node = context.node
    keep_query_to(name, request, local)
    local.is_poll = outbound.path in POLL_PATHS
    local.name = name
    if isinstance(target, Model) and not _may_load(request):
        await _check_is_loaded(context.runtime, target.id)
    if local.is_poll:
        return await relay(request, local, target)
    if node is None or isinstance(target, PeerModel):
        return await relay(request, local, target, is_inference=True)
    call = await _call(request, local, target, is_inference=True)
    as_sent = replace(outbound, path=request.scope["path"], headers=local.headers, chat=None)
    forwarded = None  # a request from another node is not passed on again
    if not token_of(request):
        forwarded = Forwarded(as_sent, name, caller_of(request).role)
    return ClusterRelay(node, context.streams, call, local, forwarded)


def _may_load(request: Request) -> bool:
    return request.query_params.get("autoload", "") in ("", "true", "1")


async def _check_is_loaded(runtime: Runtime, model: str) -> None:
    """Raise Refusal unless the model can answer. One that is starting is waited for."""
    while runtime.view.model(model).state == "starting":
        await runtime.events.wait_for("model")
    runtime.requests.peek(model)


def keep_query_to(name: str, request: Request, outbound: Outbound) -> None:
    """Where the body or the path has named the model, the server may still go by `?model=`."""
    if caller_of(request).models is not None and "model" in request.query_params:
        outbound.query = request.url.include_query_params(model=name).query.encode()


def _filtered(outbound: Outbound, target: Model | PeerModel, name: str, asked: object) -> Outbound:
    """The request with its model's filters and defaults, and the name that its server expects."""
    if isinstance(target, PeerModel):
        filters = target.peer.filters
        model_name = target.name
    else:
        filters = target.filters
        model_name = target.use_model_name or (name if name != asked else "")
    body = outbound.body
    if isinstance(body, Form):
        return replace(outbound, body=Form(body.parts, model_name))
    if not isinstance(body, Body):
        return replace(outbound)
    dialect = outbound.dialect
    chat = dialect.as_chat(body) if dialect and not dialect.pins_by_chat else None
    spoken = dialect_of(outbound.chat_path) if chat else dialect
    sent = chat or body
    if spoken and isinstance(target, Model) and target.prompt_defaults != PromptDefaults():
        sent = spoken.with_defaults(sent, target.prompt_defaults)
    sent = apply_filters(sent, filters, name, model_name)
    return replace(outbound, chat=sent) if chat else replace(outbound, body=sent)


async def _select(request: Request, outbound: Outbound, asked: str | None) -> str:
    """The name after the default, the active profile and any selector."""
    context = context_of(request)
    names = context.names
    if asked and is_for_ollama(request):
        asked = names.as_in_ollama(asked)
    name = permitted_name(request, asked)
    preferred = context.runtime.config.preferred_by_warm(name)
    if preferred is not None:
        preferred = preferred and await _by_selector(request, outbound, names.pinned(preferred))
        tokens = int(request.headers.get("content-length", 0)) // FEWEST_BYTES_PER_TOKEN
        demands = await off_loop(request, outbound.demands)
        return names.warmest(preferred, tokens, caller_of(request), demands)
    return await _by_selector(request, outbound, name)


async def _by_selector(request: Request, outbound: Outbound, name: str) -> str:
    context = context_of(request)
    if selector := context.runtime.config.selectors.get(name):
        if any(map(context.runtime.config.may_be_listed, selector.targets)):
            await context.runtime.peers.until_asked()
        key, is_new = await off_loop(request, _conversation_key, request, outbound)
        tag = cache_options.tag_of(request.headers)
        demands = await off_loop(request, outbound.demands)
        return context.names.choose(name, selector, tag, key, is_new, demands)
    return name


def _conversation_key(request: Request, outbound: Outbound) -> tuple[str | None, bool]:
    """What the conversation's turns have in common, and whether this is its first."""
    owner = caller_of(request).owner
    session = cache_options.session_of(request.headers)
    if session:
        return digest(owner, session), False
    conversation = replace(outbound).read_conversation()
    if conversation is None:
        return None, True
    prompt = conversation.prompt
    opening = prompt.text[: prompt.opening_end]
    return digest(owner, opening), not prompt.has_history


async def relay(
    request: Request, outbound: Outbound, target: Model | PeerModel, *, is_inference: bool = False
) -> ASGIApp:
    """The response that relays the request to a peer, or to a model of this machine."""
    runtime = runtime_of(request)
    streams = context_of(request).streams
    if isinstance(target, PeerModel):
        outbound.headers = for_peer(outbound.headers, runtime.config)
        caller = caller_of(request)
        priority = outbound.priority(caller.priority)
        call = caller.call(
            target.id, outbound.path, runtime.clock, priority=priority, is_inference=is_inference
        )
        return Relay(runtime, streams, call, outbound, target.peer)
    if outbound.is_poll and not runtime.view.model(target.id).is_serving:
        last_found = runtime.view.model(target.id).capabilities
        if outbound.path == "/props" and last_found:
            return json_response(caller_of(request).sees(last_found.props, target.id))
        raise not_loaded(target.id)
    if await _drops_tools(request, outbound, target):
        outbound.reply_headers.append((b"x-swapper-ignored", b"tools"))
    call = await _call(request, outbound, target, is_inference=is_inference)
    return Relay(runtime, streams, call, outbound, None)


async def _drops_tools(request: Request, outbound: Outbound, target: Model) -> bool:
    """Whether the request has tools, and the server has said that its template takes none."""
    body = outbound.body
    if not (outbound.dialect and isinstance(body, Body) and "tools" in body.fields):
        return False
    model = runtime_of(request).view.model(target.id)
    if model.capabilities is None or "tools" in (model.abilities() or ()):
        return False
    return bool(await off_loop(request, body.get, "tools"))


async def _call(request: Request, outbound: Outbound, model: Model, *, is_inference: bool) -> Call:
    """The runtime's record of the request. A client without a session may be handed a cookie."""
    hands_out = runtime_of(request).config.session_cookie and not token_of(request)
    if outbound.dialect and hands_out and not cache_options.session_of(request.headers):
        session = secrets.token_urlsafe(16)
        cookie = f"{cache_options.SESSION_COOKIE}={session}; Path=/; HttpOnly; SameSite=Lax"
        outbound.reply_headers.append((b"set-cookie", cookie.encode()))
        outbound.headers = [(b"x-swapper-session", session.encode()), *outbound.headers]
    conversation = await off_loop(request, outbound.read_conversation)
    caller = caller_of(request)
    return caller.call(
        model.id,
        outbound.path,
        runtime_of(request).clock,
        priority=outbound.priority(caller.priority),
        is_inference=is_inference,
        takes_slot=outbound.embeds_or_ranks,
        conversation=conversation,
        ttl=outbound.ttl,
    )


routes = [Route(path, infer, methods=["POST"]) for path in POST_PATHS]
routes += [Route(path, infer) for path in GET_PATHS]
