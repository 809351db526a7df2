"""/logs: swapper's own lines and its models' output."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from swapper.api.context import context_of, count_in_query
from swapper.api.routes.live_feed import follow, live_response
from swapper.errors import Refusal, quote
from swapper.telemetry.events import Event
from swapper.telemetry.log import Tail


def _source(request: Request) -> tuple[str, str | None, Tail]:
    """`all`, `proxy` or `upstream`; the one model that is meant, if any; and the history."""
    context = context_of(request)
    name = request.path_params.get("source") or "all"
    if name in ("proxy", "upstream") or not request.path_params.get("source"):
        return name, None, context.log.tails[name]
    if model := context.runtime.config.find(name):
        return "upstream", model.id, context.runtime.view.model(model.id).output
    known = ", ".join(["proxy", "upstream", *context.runtime.config.models])
    raise Refusal("invalid_request", f"{quote(name)} has no log on this node. Use one of: {known}.")


async def history(request: Request) -> Response:
    if request.scope["path"] == "/logs" and "text/html" in request.headers.get("accept", ""):
        return RedirectResponse("ui/", 302)
    tail = _source(request)[2]
    headers = {"x-content-type-options": "nosniff", "x-swapper-log-end": str(tail.end)}
    return PlainTextResponse(tail.after(count_in_query(request, "after")), headers=headers)


async def stream(request: Request) -> Response:
    context = context_of(request)
    source, model, tail = _source(request)

    def first() -> bytes:
        return b"" if "no-history" in request.query_params else tail.text().encode(errors="replace")

    def render(event: Event) -> bytes | None:
        if event.kind != "output":
            text = context.log.line(event) if source != "upstream" else None
        elif source != "proxy" and model in (None, event.data["model"]):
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
