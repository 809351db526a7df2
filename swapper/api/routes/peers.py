"""The peers, and how the fetching of their lists of models goes, in llama-swap's shape."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import runtime_of
from swapper.api.dialects import json_response
from swapper.errors import Refusal, quote


async def list_peers(request: Request) -> Response:
    runtime = runtime_of(request)
    await runtime.peers.until_asked()
    return json_response([runtime.peers.describe(id) for id in sorted(runtime.config.peers)])


async def refresh(request: Request) -> Response:
    runtime = runtime_of(request)
    id = request.path_params["id"]
    if id not in runtime.config.peers:
        raise Refusal("not_found", f"There is no peer {quote(id)}. See /api/peers.")
    await runtime.peers.refresh(id)
    return json_response(runtime.peers.describe(id))


routes = [
    Route("/api/peers", list_peers),
    Route("/api/peers/{id:path}/refresh", refresh, methods=["POST"]),
]
