"""llama-swap's management routes, with its reply shapes."""

import shlex

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swapper import __version__
from swapper.api.context import context_of, runtime_of
from swapper.api.dialects import json_response
from swapper.api.guards.limits import read_json
from swapper.api.guards.roles import caller_of, check_is_admin, open_to
from swapper.config.macros import PORT
from swapper.config.sections import Profile
from swapper.errors import Refusal, quote


async def running(request: Request) -> Response:
    runtime = runtime_of(request)
    rows = []
    for model, port, phase in runtime.view.processes():
        command = shlex.join(word.replace(PORT, str(port)) for word in model.cmd)
        proxy = runtime.config.redact(model.proxy.replace(PORT, str(port)))
        process = {"model": model.id, "state": phase, "cmd": runtime.config.redact(command)}
        about = {"ttl": int(model.ttl or 0), "name": model.name, "description": model.description}
        rows.append({**process, "proxy": proxy, **about})
    return json_response({"running": rows})


async def unload_all(request: Request) -> Response:
    await runtime_of(request).commands.unload()
    return json_response({"msg": "ok"}) if request.method == "POST" else PlainTextResponse("OK")


async def list_profiles(request: Request) -> Response:
    context = context_of(request)
    profiles = [
        {"id": name, "description": profile.description, "pins": profile.pins}
        for name, profile in sorted(context.runtime.config.profiles.items())
        if isinstance(profile, Profile)
    ]
    return json_response({"active": context.names.profile, "profiles": profiles})


async def activate_profile(request: Request) -> Response:
    context = context_of(request)
    body = await read_json(request)
    name = body.get("name")
    if "name" not in body.fields or not isinstance(name, str | None):
        raise Refusal("invalid_request", 'Send {"name": "PROFILE"}, or {"name": null} for none.')
    if name is not None and not isinstance(context.runtime.config.profiles.get(name), Profile):
        raise Refusal("not_found", f"There is no profile {quote(name)}. See /api/profiles.")
    context.names.profile = name
    return json_response({"active": name})


@open_to("user")
async def cancel(request: Request) -> Response:
    text = request.path_params["number"]
    number = int(text) if text.isdecimal() and len(text) < 19 else 0
    refusal = Refusal("cancelled", "The request was cancelled through the dashboard or the API.")
    call = runtime_of(request).requests.find(number)
    if call is None:
        raise Refusal("not_found", f"No request {quote(text)} is open. See /api/status.")
    if call.owner != caller_of(request).owner:
        check_is_admin(request, "Cancelling another key's request")
    call.interruption.interrupt(refusal)
    return json_response({"msg": "ok"})


@open_to("user")
async def version(request: Request) -> Response:
    return json_response({"version": __version__, "commit": "unknown", "build_date": "unknown"})


routes = [
    Route("/running", running),
    Route("/unload", unload_all),
    Route("/api/models/unload", unload_all, methods=["POST"]),
    Route("/api/profiles", list_profiles),
    Route("/api/profiles/active", activate_profile, methods=["PUT"]),
    Route("/api/inflight/{number}/cancel", cancel, methods=["POST"]),
    Route("/api/version", version),
]
