"""GET /v1/models. Front ends poll it, so it never loads anything."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import reloader_of, runtime_of
from swapper.api.dialects import json_response
from swapper.config.types import Model

STARTED = int(time.time())


def _entry(model: Model, loaded: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": model.id,
        "object": "model",
        "created": STARTED,
        "owned_by": "swapper",
        "status": {"value": "loaded" if loaded else "unloaded"},
    }
    described = {"name": model.name, "description": model.description}
    return entry | {field: text for field, text in described.items() if text}


async def list_models(request: Request) -> Response:
    await reloader_of(request).look_for_models(max_age=0.5)
    runtime = runtime_of(request)
    entries = [
        _entry(model, runtime.scheduler.models[name].state in ("ready", "draining"))
        for name, model in sorted(runtime.config.models.items())
        if not model.unlisted
    ]
    return json_response({"object": "list", "data": entries})


routes = [Route("/v1/models", list_models), Route("/models", list_models)]
