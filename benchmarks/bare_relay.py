"""The least that a Starlette and httpx relay can be. usage: bare_relay.py PORT UPSTREAM_URL"""

import sys

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
client = httpx.AsyncClient(base_url=sys.argv[2], limits=limits, timeout=None, trust_env=False)


async def relay(request: Request) -> Response:
    outbound = client.build_request(request.method, request.url.path, content=await request.body())
    reply = await client.send(outbound, stream=True)
    closing, kind = BackgroundTask(reply.aclose), reply.headers["content-type"]
    return StreamingResponse(reply.aiter_raw(), media_type=kind, background=closing)


app = Starlette(routes=[Route("/{path:path}", relay, methods=["GET", "POST"])])
uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
