"""A request to Ollama's address, made ready for the routes that serve OpenAI's API."""

from dataclasses import replace

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from starlette.requests import Request

from swapper.api.dialects import ollama_media, ollama_v1
from swapper.api.dialects.body import Body
from swapper.api.guards.limits import off_loop
from swapper.api.relay.outbound import Outbound

_one_at_a_time = CapacityLimiter(1)  # a small file may hold a very large image


async def adapted(request: Request, outbound: Outbound) -> Outbound:
    """Raises Refusal."""
    if not (outbound.dialect and isinstance(outbound.body, Body)):
        return outbound
    body = await without_webp(request, outbound.body)
    dialect, body = await off_loop(request, ollama_v1.translated, outbound.dialect, body)
    return replace(outbound, body=body, dialect=dialect)


async def without_webp(request: Request, body: Body) -> Body:
    """Raises Refusal."""
    if ollama_media.RIFF not in body.encode({}):
        return body
    return await run_sync(ollama_media.without_webp, body, limiter=_one_at_a_time)
