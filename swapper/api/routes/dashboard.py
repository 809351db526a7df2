"""The dashboard's files and its live feed, and /metrics."""

import functools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import Context, context_of, runtime_of
from swapper.api.dialects import json_response, sse
from swapper.api.dialects.base import Json
from swapper.api.guards.access import may_read_text
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.guards.tickets import outcomes_of
from swapper.api.routes.listing import listed_models
from swapper.api.routes.live_feed import live_response
from swapper.api.routes.passthrough import pass_by_query
from swapper.errors import Refusal, quote
from swapper.service import metrics
from swapper.service.callers import Caller, reason_for_user
from swapper.system.hashing import digest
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
SMALLEST_COMPRESSED = 1 << 14  # bytes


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
    return Response(_content_of(name), media_type=_TYPES[name.split(".")[-1]], headers=_HEADERS)


@functools.cache
def _content_of(name: str) -> bytes:
    """A page asks for two dozen small files, and each read from the disk would need a thread."""
    return FILES[name].read_bytes()


class Seen(NamedTuple):
    """How far a reader has got."""

    requests: int = 0
    until: float = 0.0
    view: str = ""  # from `_view_of`


def _view_of(request: Request) -> str:
    """It changes when what a reader has kept may no longer be true, or its own to see."""
    runtime = runtime_of(request)
    caller = caller_of(request)
    erased = runtime.differences.erased_for(caller.owner)
    return digest(runtime.boot, caller.name, caller.role, caller.models, erased)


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
    return update, Seen(count, context.runtime.clock.wall(), seen.view)


@open_to("user")
async def poll(request: Request) -> ASGIApp:
    """A browser has six connections for all its tabs, so the dashboard holds none open."""
    context = context_of(request)
    try:
        seen = msgspec.json.decode(request.query_params.get("after", "[]"), type=Seen)
    except ValueError:
        raise Refusal("invalid_request", "Give the last reply's `next` as `after`.") from None
    view = _view_of(request)
    is_first = seen.view != view
    if is_first:
        seen = Seen(view=view)
    update, seen = await _update(context, caller_of(request), seen)
    update["requests"] = _with_differences(request, update["requests"])
    update["outcomes"] = outcomes_of(request, request.query_params.getlist("ticket"))
    update["is_closing"] = context.runtime.view.is_closing
    update["is_first"] = is_first
    update["next"] = msgspec.json.encode(seen).decode()
    return GZipMiddleware(json_response(update), SMALLEST_COMPRESSED, compresslevel=1)


@open_to("user")
async def chat_models(request: Request) -> Response:
    """The names that the caller may chat with. It looks for new models, which can be slow."""
    context = context_of(request)
    config = context.runtime.config
    caller = caller_of(request)
    listed = await listed_models(request, max_age=2)
    kinds = {name: entry["swapper"]["kind"] for name, entry in listed.items()}
    for name in config.models:  # with those that are unlisted
        kinds.setdefault(name, context.runtime.view.model(name).kind())
    for name in config.selectors:
        kinds.setdefault(name, None)
    chatting = (name for name, kind in kinds.items() if kind in ("chat", None))
    names = [name for name in chatting if context.names.may_use(caller, name)]
    default = config.find(config.default_model)
    wanted = default.id if default else config.default_model
    if config.preferred_by_warm(wanted) is not None and caller.models is None:
        names.insert(0, wanted)
    return json_response({"models": names, "default": wanted if wanted in names else None})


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
    Route("/api/updates/models", chat_models),
    Route("/api/requests", recent_requests),
    Route("/metrics", get_metrics),
]
