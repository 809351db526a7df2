"""/logs: swapper's own lines and its models' output."""

import io
from collections import deque

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from swapper.api.context import context_of, count_in_query
from swapper.api.routes.live_feed import follow, live_response
from swapper.errors import Refusal, quote
from swapper.service.log import SOURCES_OF_ALL, source_of
from swapper.telemetry.events import Event
from swapper.telemetry.log import Tail


def _source(request: Request) -> tuple[str, str | None, Tail]:
    """`all`, `proxy`, `upstream` or `http`; the one model that is meant, if any; the history."""
    context = context_of(request)
    name = request.path_params.get("source") or "all"
    if name in ("proxy", "upstream") or not request.path_params.get("source"):
        return name, None, context.log.tails[name]
    if model := context.runtime.config.find(name):
        return "upstream", model.id, context.runtime.view.model(model.id).output
    if name == "http":
        return name, None, context.log.tails[name]
    known = ", ".join(["proxy", "upstream", "http", *context.runtime.config.models])
    raise Refusal("invalid_request", f"{quote(name)} has no log on this node. Use one of: {known}.")


def _lines_wanted(request: Request) -> int | None:
    return count_in_query(request, "lines") if "lines" in request.query_params else None


def _last_lines(text: str, count: int | None) -> str:
    return "".join(deque(io.StringIO(text, newline="\n"), maxlen=count))


async def history(request: Request) -> Response:
    if request.scope["path"] == "/logs" and "text/html" in request.headers.get("accept", ""):
        return RedirectResponse("ui/", 302)
    tail = _source(request)[2]
    headers = {"x-content-type-options": "nosniff", "x-swapper-log-end": str(tail.end)}
    text = tail.after(count_in_query(request, "after"))
    return PlainTextResponse(_last_lines(text, _lines_wanted(request)), headers=headers)


async def stream(request: Request) -> Response:
    context = context_of(request)
    source, model, tail = _source(request)
    sources = SOURCES_OF_ALL if source == "all" else (source,)
    lines = 0 if "no-history" in request.query_params else _lines_wanted(request)

    def first() -> bytes:
        return _last_lines(tail.text(), lines).encode(errors="replace")

    def render(event: Event) -> bytes | None:
        if source_of(event) not in sources:
            return None
        if event.kind != "output":
            text = context.log.line(event)
        elif model in (None, event.data["model"]):
            text = event.data["text"]
        else:
            text = None
        return text.encode(errors="replace") if text else None

    return live_response(follow(context.runtime, first, render), "text/plain")


routes = [
    Route("/logs", history),
    Route("/logs/stream", stream),
    Route("/logs/stream/{source:path}", stream),
    Route("/api/logs/{source:path}", history),
]
