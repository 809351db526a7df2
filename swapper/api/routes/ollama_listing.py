"""Ollama's routes that describe the server and its models. None loads anything."""

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swapper import __version__
from swapper.api.context import Context, context_of, permitted_name
from swapper.api.dialects import json_response
from swapper.api.dialects.base import Json
from swapper.api.dialects.ollama import PREFIX, timestamp
from swapper.api.dialects.ollama_requests import OllamaRequest, in_lower_case
from swapper.api.guards.limits import read_json
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.routes.listing import listed_models
from swapper.api.routes.ollama_description import Description
from swapper.config.types import Model
from swapper.engines.base import About
from swapper.errors import Refusal
from swapper.system.devices import HOST
from swapper.telemetry.status import CloudStatus, ModelStatus

API_VERSION = "0.24.0"  # the Ollama that it is tested against; some clients refuse a low one
FOREVER = 100 * 365 * 86400  # as the `ollama` command shows it


class _ShowRequest(OllamaRequest):
    verbose: bool | None = None


def check_is_named(request: Request, model: str | None) -> None:
    if not (model or context_of(request).runtime.config.default_model):
        raise Refusal("invalid_request", "model is required. Give its name, or set defaultModel.")


async def _described(context: Context, name: str) -> Description:
    """Of a selector it is the first target, and of another machine's model little is known."""
    model = context.runtime.config.find(context.names.targets(name)[0])
    if model is None:
        return Description(Model(id=name), About(), context.started_at)
    return await run_sync(Description.of, model, context.started_at)


@open_to("user")
async def tags(request: Request) -> Response:
    context = context_of(request)
    models = []
    for name, listed in (await listed_models(request)).items():
        described = await _described(context, name)
        models.append((described.modified_at, described.as_listed(name, listed)))
    models.sort(key=lambda pair: -int(pair[0]))  # the newest first
    return json_response({"models": [entry for _, entry in models]})


@open_to("user")
async def loaded(request: Request) -> Response:
    context = context_of(request)
    models = []
    for model in context.runtime.status().models:
        is_own = context.names.may_reach(caller_of(request), model.id)
        if is_own and model.state in ("ready", "draining"):
            models.append(await _loaded_entry(context, model))
    return json_response({"models": models})


async def _loaded_entry(context: Context, model: ModelStatus) -> Json:
    stays_for = min(FOREVER, context.runtime.view.model(model.id).stays_for)
    expires = context.runtime.clock.wall() + stays_for
    on_gpus = sum(size for device, size in model.memory.items() if device != HOST)
    described = await _described(context, model.id)
    # The `ollama` command shows the ratio of the two sizes as the share that runs on the GPU.
    is_all_on_gpus = on_gpus >= described.about.size > 0
    return described.entry(model.id) | {
        "size": on_gpus if is_all_on_gpus else sum(model.memory.values()),
        "size_vram": on_gpus,
        "expires_at": timestamp(expires),
        "context_length": model.context or 0,
    }


@open_to("user")
async def show(request: Request) -> Response:
    context = context_of(request)
    asked = _ShowRequest.of(in_lower_case(await read_json(request)))
    check_is_named(request, asked.model or asked.name)
    listed = await listed_models(request)
    name = permitted_name(request, context.names.as_in_ollama(asked.model or asked.name or ""))
    if (preferred := context.runtime.config.preferred_by_warm(name)) is not None:
        name = context.names.warmest(preferred, 0, caller_of(request))
    if name not in listed and not context.runtime.config.destination(name):
        raise context.names.unknown(name)
    described = await _described(context, name)
    model = described.model
    entry = listed.get(name) or listed.get(model.id, {})
    shown = await run_sync(described.as_shown, entry, bool(asked.verbose))
    for part in shown.keys() & {"model_info", "projector_info", "details"}:
        shown[part] = caller_of(request).sees(shown[part], model.id)
    return json_response(shown)


@open_to("user")
async def root(request: Request) -> Response:
    return PlainTextResponse("Ollama is running")


@open_to("user")
async def version(request: Request) -> Response:
    return json_response({"version": API_VERSION, "swapper": __version__})


@open_to("user")
async def status(request: Request) -> Response:
    return json_response({"cloud": CloudStatus()})


routes = [
    *(Route(path, root) for path in (PREFIX, f"{PREFIX}/")),
    Route(f"{PREFIX}/api/version", version),
    Route(f"{PREFIX}/api/status", status),
    Route(f"{PREFIX}/api/tags", tags),
    Route(f"{PREFIX}/api/ps", loaded),
    Route(f"{PREFIX}/api/show", show, methods=["POST"]),
]
