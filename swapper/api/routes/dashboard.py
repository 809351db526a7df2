"""The dashboard's files and its live feed, and /metrics."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import Context, context_of, runtime_of
from swapper.api.dialects import json_response, sse
from swapper.api.dialects.base import Json
from swapper.api.guards.access import may_read_text
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.routes.live_feed import live_response
from swapper.api.routes.passthrough import pass_by_query
from swapper.errors import Refusal, quote
from swapper.service import metrics
from swapper.service.callers import Caller, reason_for_user
from swapper.telemetry.events import Event

FILES = {path.name: path for path in Path(__file__).with_name("ui").iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'self'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
BUSY_INTERVAL = 0.25
IDLE_INTERVAL = 1.0
SHORTEST_INTERVAL = 0.1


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


class Seen(NamedTuple):
    """How far a reader has got."""

    requests: int = 0
    until: float = 0.0
    boot: str = ""
    erased: int = 0  # differences, of which the reader may keep copies


def _with_differences(request: Request, records: list[Json]) -> list[Json]:
    """The records, with the difference of each that is the caller's own."""
    differences = runtime_of(request).differences
    owner = caller_of(request).owner
    if not may_read_text(request):
        return [record | {"difference": None} for record in records]
    return [record | {"difference": differences.of(record["id"], owner)} for record in records]


async def _update(context: Context, caller: Caller, seen: Seen) -> tuple[Json, Seen]:
    """The whole status, and the requests, changes and work ahead that are new."""
    await context.runtime.view.refresh(max_age=2)
    activity = context.runtime.activity
    changes = [change for change in activity.changes if change["at"] > seen.until]
    if not caller.is_admin:
        changes = [
            change | {"reason": reason_for_user(change["model"], change["state"])}
            for change in changes
            if context.names.may_reach(caller, change["model"])
        ]
    count = activity.totals["requests"]
    requests = activity.requests(caller.only_owner, max(0, count - seen.requests))
    requests = [caller.sees_request(record) for record in requests]
    update = {
        "status": context.status(caller),
        "requests": requests,
        "changes": changes,
        "ahead": activity.ahead(caller.only_owner, seen.until),
    }
    return update, Seen(count, context.runtime.clock.wall(), context.runtime.boot)


@open_to("user")
async def poll(request: Request) -> Response:
    """A browser has six connections for all its tabs, so the dashboard holds none open."""
    context = context_of(request)
    try:
        seen = msgspec.json.decode(request.query_params.get("after", "[]"), type=Seen)
    except ValueError:
        raise Refusal("invalid_request", "Give the last reply's `next` as `after`.") from None
    caller = caller_of(request)
    erased = context.runtime.differences.erased_for(caller.owner)
    is_first = seen.boot != context.runtime.boot or not seen.until or seen.erased != erased
    if is_first:
        await context.reloader.look_for_models(max_age=2)
    update, seen = await _update(context, caller, Seen() if is_first else seen)
    update["requests"] = _with_differences(request, update["requests"])
    after = msgspec.json.encode(seen._replace(erased=erased)).decode()
    return json_response(update | {"is_first": is_first, "next": after})


@open_to("user")
async def live(request: Request) -> Response:
    context = context_of(request)
    runtime = runtime_of(request)

    async def updates() -> AsyncIterator[bytes]:
        news = anyio.Event()
        seen = Seen()

        def on_event(event: Event) -> None:
            if event.kind in ("model", "request", "ahead"):
                news.set()

        with runtime.events.listening(on_event):
            while not runtime.commands.has_shut_down:
                news = anyio.Event()
                update, seen = await _update(context, caller_of(request), seen)
                yield sse.event(update)
                await anyio.sleep(SHORTEST_INTERVAL)
                with anyio.move_on_after(BUSY_INTERVAL if runtime.view.calls else IDLE_INTERVAL):
                    await news.wait()

    await context.reloader.look_for_models(max_age=2)
    return live_response(updates(), "text/event-stream")


@open_to("user")
async def recent_requests(request: Request) -> Response:
    caller = caller_of(request)
    records = runtime_of(request).activity.requests(caller.only_owner)
    records = [caller.sees_request(record) for record in records]
    return json_response({"requests": _with_differences(request, records)})


async def get_metrics(request: Request) -> ASGIApp:
    if request.query_params.get("model"):
        return await pass_by_query(request)
    return Response(context_of(request).metrics.render(), media_type=metrics.CONTENT_TYPE)


routes = [
    *(Route(path, to_dashboard) for path in ("/", "/ui", "/upstream")),
    Route("/ui/{name:path}", file),
    Route("/favicon.ico", file),
    Route("/api/live", live),
    Route("/api/updates", poll),
    Route("/api/requests", recent_requests),
    Route("/metrics", get_metrics),
]
