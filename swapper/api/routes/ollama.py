"""Ollama's routes that run, pull or delete a model."""

from collections.abc import AsyncIterator, Iterator
from urllib.parse import quote as percent_encoded

import anyio
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import Context, context_of
from swapper.api.dialects import json_response
from swapper.api.dialects.base import Json
from swapper.api.dialects.body import Body
from swapper.api.dialects.ollama import CONTENT_TYPE, GENERATING, PREFIX, Ollama, line
from swapper.api.dialects.ollama_requests import OPTIONS, OllamaRequest, TextRequest
from swapper.api.guards.access import check_may_manage
from swapper.api.guards.limits import off_loop, read_json
from swapper.api.guards.roles import caller_of, check_is_admin, open_to
from swapper.api.relay.outbound import Outbound
from swapper.api.routes.inference import find_target, relay_anywhere
from swapper.api.routes.live_feed import live_response
from swapper.api.routes.ollama_listing import capabilities_of
from swapper.config.types import Model, PeerModel
from swapper.engines import engine_for
from swapper.errors import Refusal, quote
from swapper.models import pulled
from swapper.service.pulls import Pull

PROGRESS_INTERVAL = 0.2
MOST_REPORTED = 1000
_NO_SUCH_THING = {
    "create": "Make it with Ollama, whose store swapper reads, or give it settings in the config",
    "copy": "Give the model an alias in the config",
    "push": "Use Ollama for that",
    "blobs": "Make the model with Ollama, whose store swapper reads",
}


@open_to("user", "node")
async def generate(request: Request) -> ASGIApp:
    body = await read_json(request)
    asked = await off_loop(request, TextRequest.of, body)
    return await run_model(request, GENERATING[request.scope["path"]], body, asked)


async def run_model(request: Request, dialect: Ollama, body: Body, asked: OllamaRequest) -> ASGIApp:
    """Relay the request to its model. An empty one only loads or unloads that."""
    context = context_of(request)
    path = request.scope["path"]
    caller = caller_of(request)
    ttl = asked.ttl if caller.is_admin else None
    outbound = Outbound("POST", path, b"", request.scope["headers"], body, dialect, ttl=ttl)
    name, target = await find_target(request, outbound, asked.model)
    is_local = target.id in context.runtime.config.models
    if asked.is_empty:
        commands = context.runtime.commands
        reason = "unload" if asked.ttl == 0 else "load"
        if reason == "unload":
            check_is_admin(request, "Unloading a model")
        if is_local and isinstance(target, Model):
            await (
                commands.unload(target.id) if ttl == 0 else commands.load(target, ttl, caller.owner)
            )
        return json_response(dialect.empty_reply(asked.model or name, reason))
    ignored = await _ignored(context, body, asked, target if is_local else None)
    if ttl != asked.ttl:
        ignored["keep_alive"] = "only an admin's key decides how long a model stays"
    if ignored:
        outbound.reply_headers.append((b"x-swapper-ignored", _report(context, target.id, ignored)))
    return await relay_anywhere(request, outbound, asked.model, name, target)


async def _ignored(
    context: Context, body: Body, asked: OllamaRequest, model: Model | PeerModel | None
) -> dict[str, str]:
    """What will have no effect, with the reason. Raises Refusal for tools that would be lost."""
    options = {name: value for name, value in (asked.options or {}).items() if value is not None}
    fields = body.fields.keys() - set(asked.__struct_fields__)
    ignored = dict.fromkeys(sorted(fields), "swapper doesn't know it")
    for name in options.keys() - {*OPTIONS, "num_ctx"}:
        ignored[name] = "it is no sampling option. Set its flag in the model's `args` or `cmd`"
    ignored |= asked.without_effect()
    if not isinstance(model, Model):
        return ignored
    view = context.runtime.view.model(model.id)
    has = view.context()
    kind = view.kind()
    if has and isinstance(wanted := options.get("num_ctx"), int | float) and wanted > has:
        ignored["num_ctx"] = f"its context is {has}. Raise that in the config"
    if not isinstance(asked, TextRequest):
        return ignored
    if (asked.think or asked.tools) and (about := await run_sync(engine_for(model).about)).template:
        can = capabilities_of(model, about, kind)
        if asked.tools and "tools" not in can:  # clients look for Ollama's words
            fix = "Choose another model, or give it a template that has them"
            raise Refusal("invalid_request", f"{quote(model.id)} does not support tools. {fix}.")
        if asked.think and "thinking" not in can:
            ignored["think"] = "its chat template has no such thing"
    return ignored


def _report(context: Context, model: str, ignored: dict[str, str]) -> bytes:
    """In the log only once, as clients send the same with every request."""
    shown = {name[:40]: ignored[name] for name in sorted(ignored)[:20]}
    for name, reason in shown.items():
        if (model, name) not in context.reported and len(context.reported) < MOST_REPORTED:
            context.reported.add((model, name))
            context.runtime.events.warn(f'{quote(name)} was ignored for "{model}": {reason}.')
    return ", ".join(map(percent_encoded, shown)).encode()


async def _named(request: Request) -> tuple[str, OllamaRequest]:
    check_may_manage(request)
    asked = OllamaRequest.of(await read_json(request))
    if not (name := asked.model or asked.name):
        raise Refusal("invalid_request", "Give the model's name as `model`.")
    return name, asked


async def pull(request: Request) -> Response:
    context = context_of(request)
    name, asked = await _named(request)
    await context.reloader.look_for_models()
    is_served = context.runtime.config.destination(context.names.as_in_ollama(name), patterns=False)
    # Clients pull before they run. Only what swapper has pulled can be brought up to date.
    if is_served and not any(
        pulled.split_name(name)[0].lower() == p.repository.lower()
        for p in await run_sync(pulled.read_all)
    ):
        return Response(line({"status": "success"}), media_type=CONTENT_TYPE)
    job = await context.pulls.start(name)
    if asked.stream is not False:
        return live_response(_following(job), CONTENT_TYPE)
    job.followers += 1
    await job.ended.wait()
    return (
        json_response({"error": job.error}, 500)
        if job.error
        else json_response({"status": "success"})
    )


async def _following(job: Pull) -> AsyncIterator[bytes]:
    """As in Ollama, it stops when nobody follows it any more."""
    job.followers += 1
    try:
        yield line({"status": "pulling manifest"})
        if job.plan.reason:
            yield line({"status": job.plan.reason})
        finished: set[str] = set()
        while not job.ended.is_set():
            with anyio.move_on_after(PROGRESS_INTERVAL):
                await job.ended.wait()
            for progress in _progress(job, finished):
                yield line(progress)
        yield line({"error": job.error} if job.error else {"status": "success"})
    finally:
        job.followers -= 1
        job.is_stopped |= not job.followers


def _progress(job: Pull, finished: set[str]) -> Iterator[Json]:
    for file in job.plan.files:
        if (done := job.done.get(file.name)) is not None and file.name not in finished:
            finished.update([file.name] * (done == file.download.size))
            digest = f"sha256:{file.blob.name}"
            sizes = {"total": file.download.size, "completed": done}
            yield {"status": f"pulling {file.blob.name[:12]}", "digest": digest, **sizes}


async def delete(request: Request) -> Response:
    context = context_of(request)
    name, _ = await _named(request)
    await context.pulls.remove(context.names.as_in_ollama(name))
    return Response()


async def not_supported(request: Request) -> Response:
    what = request.scope["path"].split("/")[3]
    raise Refusal("not_supported", f"swapper has no /api/{what}. {_NO_SUCH_THING[what]}.")


routes = [
    *(Route(path, generate, methods=["POST"]) for path in GENERATING),
    Route(f"{PREFIX}/api/pull", pull, methods=["POST"]),
    Route(f"{PREFIX}/api/delete", delete, methods=["DELETE"]),
    *(
        Route(f"{PREFIX}/api/{n}", not_supported, methods=["POST"])
        for n in ("create", "copy", "push")
    ),
    Route(PREFIX + "/api/blobs/{digest}", not_supported, methods=["HEAD", "POST"]),
]
