"""Ollama's routes that pull, delete and make models."""

from collections.abc import AsyncIterator, Iterator

import anyio
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import context_of
from swapper.api.dialects import json_response
from swapper.api.dialects.base import Json
from swapper.api.dialects.ollama import CONTENT_TYPE, PREFIX, line
from swapper.api.dialects.ollama_requests import OllamaRequest, in_lower_case
from swapper.api.guards.access import check_may_manage
from swapper.api.guards.limits import read_json
from swapper.api.routes.live_feed import live_response
from swapper.errors import Refusal
from swapper.models import pulled
from swapper.service.pulls import Pull

PROGRESS_INTERVAL = 0.2
_NO_SUCH_THING = {
    "create": "Make it with Ollama, whose store swapper reads, or give it settings in the config",
    "copy": "Give the model an alias in the config",
    "push": "Use Ollama for that",
    "blobs": "Make the model with Ollama, whose store swapper reads",
}


async def _named(request: Request) -> tuple[str, OllamaRequest]:
    check_may_manage(request)
    asked = OllamaRequest.of(in_lower_case(await read_json(request)))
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
    Route(f"{PREFIX}/api/pull", pull, methods=["POST"]),
    Route(f"{PREFIX}/api/delete", delete, methods=["DELETE"]),
    *(
        Route(f"{PREFIX}/api/{n}", not_supported, methods=["POST"])
        for n in ("create", "copy", "push")
    ),
    Route(PREFIX + "/api/blobs/{digest}", not_supported, methods=["HEAD", "POST"]),
]
