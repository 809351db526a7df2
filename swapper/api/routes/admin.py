"""swapper's own routes: its state, its models, pauses and slots."""

from typing import Annotated

import msgspec
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swapper.api.context import context_of, find_model, runtime_of
from swapper.api.dialects import json_response
from swapper.api.guards.limits import read_json
from swapper.api.guards.roles import caller_of, open_to
from swapper.config.problems import ConfigError
from swapper.config.types import Model
from swapper.config.units import parse_duration
from swapper.config.values import parse_budget
from swapper.engines.base import Size
from swapper.errors import Refusal, quote, shutting_down
from swapper.service import details
from swapper.telemetry.status import CloudStatus

LONGEST_PAUSE = 365 * 86400


class _Resize(msgspec.Struct, forbid_unknown_fields=True):
    slots: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    context: Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)] | None = None
    gpu_layers: Annotated[int, msgspec.Meta(ge=0, le=9999)] | None = None
    reset: bool = False


class _Pause(msgspec.Struct, forbid_unknown_fields=True):
    duration: str | float | None = msgspec.field(default=None, name="for")


@open_to("user")
async def health(request: Request) -> Response:
    if runtime_of(request).view.is_closing:
        raise shutting_down()
    return PlainTextResponse("OK")


@open_to("user")
async def get_status(request: Request) -> Response:
    await context_of(request).reloader.look_for_models(max_age=2)
    await runtime_of(request).view.refresh(max_age=1, disk=True)
    status = context_of(request).status(caller_of(request))
    return json_response(msgspec.structs.replace(status, cloud=CloudStatus()))


async def get_plan(request: Request) -> Response:
    name = request.query_params.get("model")
    only = (await find_model(request, name)).id if name else None
    try:
        budget = parse_budget(text) if (text := request.query_params.get("budget")) else None
    except ValueError as error:
        raise Refusal("invalid_request", f"budget: {error}.") from None
    return json_response(await runtime_of(request).view.plan(only, budget))


@open_to("user")
async def show_model(request: Request) -> Response:
    context = context_of(request)
    caller = caller_of(request)
    model = await _one_model(request, request.path_params["name"])
    status = next(found for found in context.status(caller).models if found.id == model.id)
    as_run = context.runtime.view.model(model.id).as_run
    shown = await run_sync(details.describe, as_run, context.runtime.config, status)
    return json_response(shown if caller.is_admin else details.for_user(shown))


async def _one_model(request: Request, name: str) -> Model:
    """As `find_model`, but it explains a listed name that is none of this machine's models."""
    context = context_of(request)
    config = context.runtime.config
    stands_for_others = name in config.selectors or name in context.names.pins
    if not config.find(name) and (stands_for_others or name in config.peer_models):
        context.names.check(caller_of(request), name)
        what = "a peer's model, which swapper only passes requests on to"
        if stands_for_others:
            what = "a name that stands for other models. Name one of those"
        raise Refusal("invalid_request", f"{quote(name)} is {what}.")
    return await find_model(request, name)


async def load_model(request: Request) -> Response:
    runtime = runtime_of(request)
    model = await find_model(request, request.path_params["name"])
    if (data := await request.body()).strip():
        try:
            asked = msgspec.json.decode(data, type=_Resize)
        except (ValueError, RecursionError) as error:
            message = f"Give slots from 1 to 256, a context from 1, or GPU layers from 0 ({error})."
            raise Refusal("invalid_request", message) from None
        size = Size(asked.slots, asked.context, asked.gpu_layers)
        await runtime.commands.resize(model, size, reset=asked.reset)
    else:
        await runtime.commands.load(model)
    return json_response(next(found for found in runtime.status().models if found.id == model.id))


async def unload_model(request: Request) -> Response:
    model = await find_model(request, request.path_params["name"])
    await runtime_of(request).commands.unload(model.id)
    return PlainTextResponse("OK")


async def pause(request: Request) -> Response:
    try:
        given = msgspec.json.decode((await request.body()).strip() or b"{}", type=_Pause).duration
    except (ValueError, RecursionError) as error:
        raise Refusal("invalid_request", f'Send {{"for": "2h"}}, or no body ({error}).') from None
    try:
        seconds = None if given is None else parse_duration(str(given))
    except ValueError as error:
        raise Refusal("invalid_request", f"The pause's length is unreadable: {error}.") from None
    if seconds is not None and not 0 < seconds <= LONGEST_PAUSE:
        message = "A pause must be longer than 0 and at most 365d. For no end, give no length."
        raise Refusal("invalid_request", message)
    return _pause_state(request, await runtime_of(request).commands.pause(seconds))


async def resume(request: Request) -> Response:
    return _pause_state(request, await runtime_of(request).commands.resume())


def _pause_state(request: Request, warning: str) -> Response:
    return json_response(runtime_of(request).view.describe_pause(warning))


async def reload(request: Request) -> Response:
    try:
        return json_response({"warnings": await context_of(request).reloader.reload()})
    except ConfigError as error:
        message = runtime_of(request).config.redact(f"The old config stays in force. {error}")
        raise Refusal("invalid_config", message) from None


async def set_slot_tags(request: Request) -> Response:
    """PUT replaces a slot's tags until swapper restarts; DELETE goes back to the config's."""
    runtime = runtime_of(request)
    slot = request.path_params["slot"]
    tags = None
    model = await find_model(request, request.path_params["name"])
    if request.method == "PUT":
        tags = (await read_json(request)).get("tags")
        if not isinstance(tags, list) or not all(isinstance(tag, str) and tag for tag in tags):
            raise Refusal("invalid_request", 'Send the tags like this: {"tags": ["batch"]}.')
    return json_response({"id": slot, "tags": runtime.commands.set_slot_tags(model, slot, tags)})


routes = [
    *(Route(path, health) for path in ("/health", "/v1/health", "/wol-health")),
    Route("/api/reload", reload, methods=["POST"]),
    Route("/api/pause", pause, methods=["POST"]),
    Route("/api/resume", resume, methods=["POST"]),
    Route("/api/status", get_status),
    Route("/api/plan", get_plan),
    Route("/api/models/show/{name:path}", show_model),
    Route("/api/models/load/{name:path}", load_model, methods=["POST"]),
    Route("/api/models/unload/{name:path}", unload_model, methods=["POST"]),
    Route(
        "/api/models/{name:path}/slots/{slot:int}/tags", set_slot_tags, methods=["PUT", "DELETE"]
    ),
]
