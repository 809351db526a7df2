"""The dashboard's files and its live feed, and /metrics."""

import time
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import context_of, runtime_of
from swapper.api.dialects import json_response, sse
from swapper.api.dialects.base import Json
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.routes.live_feed import live_response
from swapper.api.routes.passthrough import pass_by_query
from swapper.errors import Refusal, quote
from swapper.service import metrics
from swapper.service.callers import without_output
from swapper.telemetry.events import Event

FILES = {path.name: path for path in Path(__file__).with_name("ui").iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'self'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
BUSY_INTERVAL, IDLE_INTERVAL, SHORTEST_INTERVAL = 0.25, 1.0, 0.1


@open_to("user")
async def to_dashboard(request: Request) -> Response:
    """Relative, so that it holds under a reverse proxy's prefix."""
    return RedirectResponse("ui/", 302)


@open_to("user")
async def file(request: Request) -> Response:
    name = request.path_params.get("name", "icon.svg") or "index.html"
    if "." not in name:  # llama-swap's pages, such as /ui/models, in old bookmarks
        return RedirectResponse("./" + "../" * name.count("/"), 302)
    if name not in FILES:
        raise Refusal("not_found", f"The dashboard has no file {quote(name)}.")
    return FileResponse(FILES[name], media_type=_TYPES[name.split(".")[-1]], headers=_HEADERS)


@open_to("user")
async def live(request: Request) -> Response:
    """Each event has the whole status, and the requests and changes that are new since the last."""
    context = context_of(request)
    runtime, activity, caller = context.runtime, context.runtime.activity, caller_of(request)

    def changes_since(at: float) -> list[Json]:
        new = [change for change in activity.changes if change["at"] > at]
        own = (change for change in new if context.names.may_use(caller, change["model"]))
        return new if caller.is_admin else [*map(without_output, own)]

    async def updates() -> AsyncIterator[bytes]:
        news = anyio.Event()
        sent_requests, sent_until = 0, 0.0

        def on_event(event: Event) -> None:
            if event.kind in ("model", "request"):
                news.set()

        with runtime.events.listening(on_event):
            while not runtime.view.has_shut_down:
                await runtime.view.refresh(max_age=2)
                news, unsent = anyio.Event(), activity.totals["requests"] - sent_requests
                update = {
                    "status": context.status(caller),
                    "requests": activity.requests(caller.only_owner, unsent),
                    "changes": changes_since(sent_until),
                }
                sent_requests, sent_until = activity.totals["requests"], time.time()
                yield sse.event(update)
                await anyio.sleep(SHORTEST_INTERVAL)
                with anyio.move_on_after(BUSY_INTERVAL if runtime.view.calls else IDLE_INTERVAL):
                    await news.wait()

    await context.reloader.look_for_models(max_age=2)
    return live_response(updates(), "text/event-stream")


@open_to("user")
async def recent_requests(request: Request) -> Response:
    owner = caller_of(request).only_owner
    return json_response({"requests": runtime_of(request).activity.requests(owner)})


async def get_metrics(request: Request) -> ASGIApp:
    if request.query_params.get("model"):
        return await pass_by_query(request)
    return Response(context_of(request).metrics.render(), media_type=metrics.CONTENT_TYPE)


routes = [
    *(Route(path, to_dashboard) for path in ("/", "/ui", "/upstream")),
    Route("/ui/{name:path}", file),
    Route("/favicon.ico", file),
    Route("/api/live", live),
    Route("/api/requests", recent_requests),
    Route("/metrics", get_metrics),
]
