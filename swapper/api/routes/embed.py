"""Ollama's routes for embeddings."""

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.dialects.embed import EMBEDDING, EmbedRequest
from swapper.api.dialects.ollama_requests import in_lower_case
from swapper.api.guards.limits import off_loop, read_json
from swapper.api.guards.roles import open_to
from swapper.api.routes.ollama import run_model


@open_to("user", "node")
async def embed(request: Request) -> ASGIApp:
    body = await off_loop(request, in_lower_case, await read_json(request))
    asked = await off_loop(request, EmbedRequest.of, body)
    return await run_model(request, EMBEDDING[request.scope["path"]], body, asked)


routes = [Route(path, embed, methods=["POST"]) for path in EMBEDDING]
