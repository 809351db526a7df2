"""llama-server's routes for finding, resuming and stopping a stream. None waits for a model."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import context_of
from swapper.api.dialects import json_response
from swapper.api.guards.limits import read_json
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.relay.resumable import Stream
from swapper.api.routes.live_feed import live_response
from swapper.errors import Refusal, quote


def _named(request: Request) -> tuple[str, Stream | None]:
    if not (name := request.query_params.get("conv_id")):
        raise Refusal("invalid_request", "Give the stream's X-Conversation-Id as ?conv_id=.")
    return name, context_of(request).streams.of(caller_of(request).owner).get(name)


@open_to("user")
async def resume(request: Request) -> Response:
    name, stream = _named(request)
    if stream is None:
        raise Refusal("not_found", f"This key has no stream {quote(name)}, or it has expired.")
    offset = request.query_params.get("from") or "0"
    if not (offset.isdecimal() and len(offset) < 19 and int(offset) >= stream.dropped):
        message = f"`from` must be a count of bytes, from {stream.dropped} on for this stream."
        raise Refusal("invalid_request", message)
    return live_response(stream.follow(int(offset)), "text/event-stream")


@open_to("user")
async def stop(request: Request) -> Response:
    if stream := _named(request)[1]:
        stream.stop()
        context_of(request).streams.drop(stream)
    return Response(status_code=204)


@open_to("user")
async def look_up(request: Request) -> Response:
    """An id also finds its variants, which the chat page writes as ID::MODEL."""
    asked = (await read_json(request)).get("conversation_ids")
    names = {n for n in asked if isinstance(n, str)} if isinstance(asked, list) else set()
    streams = context_of(request).streams.of(caller_of(request).owner)
    found = (s for name, s in streams.items() if not names.isdisjoint({name, name.split("::")[0]}))
    return json_response([stream.describe() for stream in found])


HANDLERS = {
    ("GET", "/v1/stream"): resume,
    ("DELETE", "/v1/stream"): stop,
    ("POST", "/v1/streams/lookup"): look_up,
}
routes = [Route(path, handler, methods=[method]) for (method, path), handler in HANDLERS.items()]
