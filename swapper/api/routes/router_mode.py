"""The management routes of llama.cpp's router mode, with its reply shapes, and its chat page."""

import contextlib
from collections.abc import AsyncIterator, Iterator

import anyio
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper import __version__
from swapper.api.context import Context, context_of, find_model
from swapper.api.dialects import json_response, sse
from swapper.api.dialects.base import Json
from swapper.api.guards.access import check_may_manage
from swapper.api.guards.limits import read_json
from swapper.api.guards.prefixes import CHAT_PAGE
from swapper.api.guards.roles import caller_of, check_is_admin, open_to
from swapper.api.routes.inference import infer
from swapper.api.routes.listing import listed_models
from swapper.api.routes.live_feed import live_response
from swapper.config.problems import ConfigError
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.errors import Refusal, quote
from swapper.models import pulled
from swapper.service.callers import Caller
from swapper.service.pulls import Pull
from swapper.telemetry.events import Event

SUCCESS = {"success": True}
INTERVAL = 0.25
_STATUS = {"starting": "loading", "ready": "loaded", "stopped": "unloaded", "failed": "unloaded"}
_STATUS["parked"] = "sleeping"


async def _name_in(request: Request) -> str:
    name = (await read_json(request)).get("model")
    if not (name and isinstance(name, str)):
        raise Refusal("invalid_request", 'Send the model\'s name like this: {"model": "NAME"}.')
    return name


@open_to("user")
async def list_models(request: Request) -> Response:
    context = context_of(request)
    is_admin = caller_of(request).is_admin
    if request.query_params.get("reload"):
        check_is_admin(request, "A reload")
        with contextlib.suppress(ConfigError):  # it has been logged
            await context.reloader.reload()
    entries = await listed_models(request)
    own = await run_sync(pulled.read_all)
    for name, entry in entries.items():
        model = context.runtime.config.models.get(name, Model())
        about = await run_sync(engine_for(model).about)
        media = {
            "input_modalities": ["text", *["image"] * about.has_projector],
            "output_modalities": ["text"],
        }
        can_remove = any(record.name in (name, *model.aliases) for record in own)
        entry["architecture"] = media | entry.get("architecture", {})
        entry |= {"aliases": model.aliases, "tags": [], "can_remove": can_remove and is_admin}
        entry["source"] = "cache" if can_remove else "preset"
        entry["status"]["args"] = list(
            map(context.runtime.config.redact, model.cmd if is_admin else ())
        )
    for name, pull in context.pulls.running.items() if is_admin else ():
        status = {"value": "downloading", "args": [], "progress": _progress(pull)}
        entries.setdefault(name, {"id": name, "object": "model", "aliases": [], "status": status})
    return json_response({"object": "list", "data": list(entries.values())})


def _progress(pull: Pull) -> Json:
    sizes = {f.download.url: (pull.done.get(f.name, 0), f.download.size) for f in pull.plan.files}
    return {url: {"done": done, "total": total} for url, (done, total) in sizes.items()}


@open_to("user")
async def load(request: Request) -> Response:
    """It answers at once, and the model waits its turn."""
    runtime = context_of(request).runtime
    model = await find_model(request, await _name_in(request))
    if runtime.view.model(model.id).state in ("starting", "ready"):
        raise Refusal("invalid_request", "model is already running")
    failures: list[Refusal] = []

    async def wait() -> None:
        try:
            await runtime.commands.load(model, owner=caller_of(request).owner)
        except Refusal as refusal:
            failures.append(refusal)

    runtime.jobs.start("loading a model", wait)
    await anyio.sleep(0.01)  # so that it is listed as loading, or has been refused outright
    if failures:
        raise failures[0]
    return json_response(SUCCESS)


async def unload(request: Request) -> Response:
    context = context_of(request)
    name = await _name_in(request)
    if pull := context.pulls.find(name):
        check_may_manage(request)
        pull.is_stopped = True
        return json_response(SUCCESS)
    runtime = context.runtime
    model = await find_model(request, name)
    view = runtime.view.model(model.id)
    if view.state in ("stopped", "failed") and not view.open_calls:
        raise Refusal("invalid_request", "model is not running")
    await runtime.commands.unload(model.id)
    return json_response(SUCCESS)


async def download(request: Request) -> Response:
    check_may_manage(request)
    pull = await context_of(request).pulls.start(await _name_in(request))
    pull.followers += 1  # so that no other client's leaving stops it
    return json_response(SUCCESS)


async def delete(request: Request) -> Response:
    check_may_manage(request)
    if not (name := request.query_params.get("model")) or "sidecar" in request.query_params:
        raise Refusal("invalid_request", "Name a model as ?model=NAME. It is deleted as a whole.")
    await context_of(request).pulls.remove(name)
    return json_response(SUCCESS)


def _event(model: str, kind: str, data: Json | None = None) -> bytes:
    return sse.event({"model": model, "event": kind} | ({} if data is None else {"data": data}))


async def _events(context: Context, caller: Caller) -> AsyncIterator[bytes]:
    runtime = context.runtime
    unsent = [b":\n\n"]
    pulls = list(context.pulls.running.values())

    def own_models() -> set[str]:
        return {name for name in runtime.config.models if context.names.may_reach(caller, name)}

    known = own_models()
    news = anyio.Event()

    def on_event(event: Event) -> None:
        is_own = event.kind == "model" and context.names.may_reach(caller, event.data["model"])
        if is_own and (status := _STATUS.get(event.data["state"])):
            code = (
                {"exit_code": int(event.data["state"] == "failed")} if status == "unloaded" else {}
            )
            kind = "model_status" if status == "loading" else "status_change"
            unsent.append(_event(event.data["model"], kind, {"status": status, **code}))
            news.set()

    def changes() -> Iterator[bytes]:
        nonlocal known
        for pull in list(pulls) if caller.is_admin else ():
            if not pull.ended.is_set():
                yield _event(pull.asked, "download_progress", _progress(pull))
                continue
            pulls.remove(pull)
            stopped = {"stopped": True} if pull.error and pull.is_stopped else None
            yield _event(
                pull.asked, "download_failed" if pull.error else "download_finished", stopped
            )
        before = known
        known = own_models()
        yield from (_event(name, "model_remove") for name in sorted(before - known))
        if known - before:
            yield _event("*", "models_reload")

    context.pulls.listeners.append(pulls)
    try:
        with runtime.events.listening(on_event):
            while not runtime.commands.has_shut_down:
                batch = b"".join([*unsent, *changes()])
                news = anyio.Event()
                unsent.clear()
                if batch:
                    yield batch
                with anyio.move_on_after(INTERVAL):
                    await news.wait()
    finally:
        context.pulls.listeners = [other for other in context.pulls.listeners if other is not pulls]


@open_to("user")
async def follow_events(request: Request) -> Response:
    return live_response(_events(context_of(request), caller_of(request)), sse.CONTENT_TYPE)


@open_to("user")
async def props(request: Request) -> ASGIApp:
    """Without a model, the chat page learns from it that there are several."""
    if request.query_params.get("model"):
        return await infer(request)
    context = context_of(request)
    default = context.runtime.config.find(
        context.names.pins.get(context.runtime.config.default_model)
        or context.runtime.config.default_model
    )
    default = (
        default if default and context.names.may_reach(caller_of(request), default.id) else None
    )
    found = default and context.runtime.view.model(default.id).capabilities
    own = {"model_alias": "swapper", "model_path": "none", "build_info": f"swapper {__version__}"}
    own_settings = {"default_generation_settings": {"params": None, "n_ctx": 0}, "ui_settings": {}}
    router = {"role": "router", "max_instances": 0, "models_autoload": True}
    known = caller_of(request).sees(found.props, default.id) if default and found else {}
    return json_response({**own, **own_settings, **known, **router})


@open_to("user")
async def page_file(request: Request) -> Response:
    if not (path := request.scope["path"].removeprefix(CHAT_PAGE)):
        return RedirectResponse(f".{CHAT_PAGE}/", 302)
    reply = await context_of(request).runtime.chat_page.get(path, "gzip")
    if not reply.is_success:
        cause = (
            "This build of llama-server has no chat page"
            if path == "/"
            else f"There is no {quote(path)}"
        )
        raise Refusal("not_found", f"{cause}.")
    return Response(reply.content, media_type=reply.headers.get("content-type"))


routes = [
    Route("/models", list_models),
    Route("/models", download, methods=["POST"]),
    Route("/models", delete, methods=["DELETE"]),
    Route("/models/load", load, methods=["POST"]),
    Route("/models/unload", unload, methods=["POST"]),
    Route("/models/sse", follow_events),
    Route("/props", props),
    *(Route(path, page_file) for path in (CHAT_PAGE, CHAT_PAGE + "/{file:path}")),
]
