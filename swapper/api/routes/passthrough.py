"""Routes of a model's own server: under /upstream/MODEL or a fixed prefix, or with ?model=."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

from starlette.requests import HTTPConnection, Request
from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp
from starlette.websockets import WebSocket

from swapper.api.context import context_of, permitted_name, runtime_of
from swapper.api.dialects import dialect_of
from swapper.api.dialects.body import Body
from swapper.api.guards.limits import read_json
from swapper.api.guards.prefixes import CHAT_PAGE, is_page_file
from swapper.api.guards.refusals import handle
from swapper.api.guards.roles import caller_of, check_is_admin, open_to
from swapper.api.relay.outbound import Outbound
from swapper.api.relay.payloads import Form, Payload, read_payload, spool
from swapper.api.routes import resuming
from swapper.api.routes.inference import (
    CONTROL_PATH,
    GET_PATHS,
    USERS_POST_PATHS,
    keep_query_to,
    relay,
)
from swapper.config.sections import Upstream
from swapper.config.types import COMFYUI, Config, Model, PeerModel
from swapper.engines import engine_for
from swapper.engines.parking import parking_for
from swapper.errors import Refusal

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_REALTIME = "/v1/realtime"
_USERS_GET_PATHS = ("", "/health", "/v1/health", "/props", "/models", "/v1/models", *GET_PATHS)
_MODELS_BY_PREFIX = {"comfyui": COMFYUI, "audiocpp": "audiocpp_auto"}
# What an open tab of ComfyUI asks for by itself.
_COMFYUI_POLLS = (*Upstream().ignore_paths, r"^/ws(/|$)", r"^/api/jobs$")
_ICON_OR_FONT = re.compile(r"\.(svg|ico|webp|webmanifest|woff2?|ttf|map)$")


class Address(NamedTuple):
    target: Model | PeerModel
    path: str  # as the client wrote it, still percent-encoded
    may_load: bool


def address_of(request: HTTPConnection) -> Address:
    context = context_of(request)
    config = context.runtime.config
    names = context.names
    _, prefix, *segments = request.scope["raw_path"].decode("latin-1").split("/")
    if prefix in _MODELS_BY_PREFIX:
        return _fixed_address(request, _MODELS_BY_PREFIX[prefix], _rest(segments))
    splits = [
        (names.pins.get(name, name) or "", _rest(segments[count:]))
        for count in range(min(len(segments), 16), 0, -1)  # an id may hold slashes
        if (name := unquote("/".join(segments[:count])))
    ]
    # A pattern would swallow the path, so it is tried on the first segment only.
    for name, path in splits:
        if target := config.destination(name, patterns=(name, path) == splits[-1]):
            return Address(target, path, may_load=not _matches(path, config.upstream.ignore_paths))
    if splits and splits[-1][0] in config.selectors:
        raise Refusal("model_not_found", "Selectors don't apply under /upstream. Name a model.")
    raise names.unknown(splits[-1][0] if splits else "")


def _fixed_address(request: HTTPConnection, name: str, path: str) -> Address:
    """The address of a path under a prefix that stands for the model with this id."""
    model = runtime_of(request).config.models.get(name)
    if model is None:
        raise context_of(request).names.unknown(name)
    is_read = request.scope.get("method", "GET") in ("GET", "HEAD")  # a websocket has no method
    is_poll = name == COMFYUI and is_read and _matches(path, _COMFYUI_POLLS)
    return Address(model, path, may_load=not is_poll)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, unquote(path)) for pattern in patterns)


def _rest(segments: list[str]) -> str:
    return quote("/".join(["", *segments]), safe="/%:@!$&()*+,;=", encoding="latin-1")


def _check_path(request: Request, path: str, target: Model | PeerModel, config: Config) -> None:
    segments = re.split(r"[/\\]", path)
    if {".", ".."} & set(segments) or "\0" in path:
        raise Refusal("invalid_request", "The path must not hold `.` or `..` segments.")
    parking = parking_for(target) if isinstance(target, Model) else None
    if parking and any(path.rstrip("/").endswith(own) for own in parking.managed_paths):
        message = "swapper parks and wakes this model itself. Remove `park` to do that yourself."
        raise Refusal("parking_is_managed", message)
    if isinstance(target, Model) and engine_for(target).slot_route in segments:
        is_read = request.method in ("GET", "HEAD")
        if len(config.api_keys) > 1 or (config.snapshots and not is_read):
            raise Refusal(
                "slots_are_managed",
                "swapper manages this model's slots and their files. See /api/status, or set "
                "`snapshots: false` and at most one API key to manage them yourself.",
            )


def _only_watches(request: Request, path: str, model: Model) -> bool:
    """Whether a GET is a monitor's, or one that a page left open makes by itself."""
    engine = engine_for(model)
    headers = request.headers
    if path in engine.polled_paths or _ICON_OR_FONT.search(path):
        return True
    is_from_page = "/upstream/" in headers.get("referer", "")
    is_page = "text/html" in headers.get("accept", "")
    is_llama = engine.is_named() or runtime_of(request).view.model(model.id).capabilities
    return bool(is_llama and is_from_page and not is_page)  # another server may generate for a GET


def _check_role(request: HTTPConnection, address: Address) -> None:
    """A server's other routes may show or change what others do, so a user gets only these."""
    caller = caller_of(request)
    target = address.target
    path = unquote(address.path)
    context_of(request).names.check(caller, target.id, is_id=True)
    method = request.scope.get("method", "")
    if method == "POST":
        is_open = path in USERS_POST_PATHS
    elif method in ("GET", "HEAD"):
        is_llama = isinstance(target, Model) and engine_for(target).is_named()
        is_open = path in _USERS_GET_PATHS or (is_llama and is_page_file(CHAT_PAGE + path))
    else:
        is_open = not method and path == _REALTIME
    # There the body could name another of that server's models.
    has_several = isinstance(target, PeerModel) or target.use_model_name
    if not (is_open or (method, path) in resuming.HANDLERS) or (has_several and caller.models):
        check_is_admin(request)


async def address_by_query(request: HTTPConnection) -> Address:
    """As in llama.cpp's router, the body of a POST may name the model too."""
    context = context_of(request)
    name = request.query_params.get("model")
    if not name and isinstance(request, Request) and (await request.body()).lstrip()[:1] == b"{":
        name = str((await read_json(request)).get("model") or "")
    if not context.runtime.config.destination(name := permitted_name(request, name)):
        await context.reloader.look_for_models()
    if (target := context.runtime.config.destination(name)) is None:
        raise context.names.unknown(name)
    return Address(target, quote(request.scope["path"]), may_load=True)


async def pass_by_query(request: Request) -> ASGIApp:
    return await _pass(request, await address_by_query(request))


@open_to("user")
async def pass_through(request: Request) -> ASGIApp:
    _check_role(request, address := address_of(request))
    return await _pass(request, address)


def _only_for(target: Model | PeerModel, payload: Payload, named: str | None) -> Payload:
    """A server may offer more models by itself, which a key with a list of models must not get."""
    if named in (None, target.id):
        return payload
    if isinstance(payload, Body):
        return Body(payload.fields | {"model": target.id})
    if isinstance(payload, Form):
        return Form(payload.parts, target.id)
    raise Refusal("not_allowed", f'This key may only name "{target.id}" as `model` here.')


async def _pass(request: Request, address: Address) -> ASGIApp:
    runtime = runtime_of(request)
    target = address.target
    is_read = request.method in ("GET", "HEAD")
    if not address.path:
        last = request.scope["raw_path"].decode("latin-1").rpartition("/")[2]
        query = f"?{request.url.query}" if request.url.query else ""
        return RedirectResponse(f"./{last}/{query}", 301 if is_read else 308)
    path = unquote(address.path)
    _check_path(request, path, target, runtime.config)
    handler = resuming.HANDLERS.get((request.method, path))
    if handler and isinstance(target, Model):
        model = runtime.view.model(target.id)
        if model.capabilities or (not model.has_loaded and engine_for(target).is_named()):
            return await handler(request)
    generates = request.method == "POST" and dialect_of(path)
    is_limited = caller_of(request).models is not None
    payload: Payload
    if is_limited and request.method == "POST":
        payload = _only_for(target, *await read_payload(request, must_be_json=bool(generates)))
    else:
        payload = await read_json(request) if generates else await spool(request)
    outbound = Outbound.of(request, path if generates else address.path, payload)
    keep_query_to(target.id, request, outbound)
    if isinstance(target, Model) and not address.may_load:
        runtime.requests.peek(target.id)  # which refuses unless it is loaded
    is_polled = isinstance(target, Model) and _only_watches(request, path, target)
    outbound.is_poll = path == CONTROL_PATH or (is_read and (not address.may_load or is_polled))
    return await relay(request, outbound, target)


def _check_names_model(socket: WebSocket) -> None:
    if not (socket.query_params.get("model") or runtime_of(socket).config.default_model):
        cause = "swapper doesn't look for a realtime session's model in its events"
        fix = f"Connect to {_REALTIME}?model=NAME, or set defaultModel in the config"
        raise Refusal("model_not_found", f"{cause}. {fix}.")


@open_to("user")
async def pass_socket(socket: WebSocket) -> None:
    from swapper.api.relay import sockets  # few set-ups ever need its imports

    try:
        is_named = socket.scope["path"] == _REALTIME
        if is_named:
            _check_names_model(socket)
        target, path, may_load = address = (
            await address_by_query(socket) if is_named else address_of(socket)
        )
        if not is_named:
            _check_role(socket, address)
        await sockets.bridge(runtime_of(socket), socket, target, path, may_load=may_load)
    except Refusal as refusal:
        context = context_of(socket)
        await socket.send_denial_response(
            await handle(context.runtime, context.names, socket, refusal)
        )


_ROOTS = [f"/{prefix}" for prefix in _MODELS_BY_PREFIX]
_PATHS = [root + "/{rest:path}" for root in ("/upstream", *_ROOTS)]
routes: list[BaseRoute] = [
    *(Route(path, pass_through, methods=_METHODS) for path in (*_ROOTS, *_PATHS)),
    *(WebSocketRoute(path, pass_socket) for path in (*_PATHS, _REALTIME)),
    Route("/slots", pass_by_query),
    Route("/lora-adapters", pass_by_query, methods=["GET", "POST"]),
    *(Route(path, pass_by_query, methods=["POST"]) for path in ("/slots/{id:int}", "/props")),
]
