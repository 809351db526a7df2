"""The routes by which nodes get each other's snapshots."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from swapper.api.context import context_of
from swapper.api.guards.roles import open_to, token_of
from swapper.cluster.node import HANDOVER_PATH, SNAPSHOT_PATH, Node
from swapper.cluster.state import SnapshotQuery
from swapper.errors import Refusal


async def _read_query(request: Request) -> tuple[Node, SnapshotQuery]:
    node = context_of(request).node
    if node is None or token_of(request) is None:
        raise Refusal("not_a_node", "Only the nodes of this cluster may use this route.")
    try:
        return node, msgspec.json.decode(await request.body(), type=SnapshotQuery)
    except ValueError as error:
        raise Refusal("invalid_request", f"This asks for no snapshot: {error}.") from None


@open_to("node")
async def give_snapshot(request: Request) -> Response:
    node, query = await _read_query(request)
    chunks = await node.give(query)
    return StreamingResponse(chunks) if chunks else Response(status_code=204)


@open_to("node")
async def take_over(request: Request) -> Response:
    node, query = await _read_query(request)
    return Response(status_code=200 if await node.fetch(query) else 204)


routes = [
    Route(SNAPSHOT_PATH, give_snapshot, methods=["POST"]),
    Route(HANDOVER_PATH, take_over, methods=["POST"]),
]
