"""llama-swap's management routes, with its reply shapes."""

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
from swapper.system import shell

# llama-swap's routes that swapper has no equal of, and what a caller is told.
_NO_FIGURES = "Its figures are at /api/status, /api/requests and /metrics"
_ABSENT = {
    "/api/events": "swapper lacks the feed of llama-swap's web page. Follow /models/sse",
    "/api/events/logs": "swapper has no feed of log events. Follow /logs/stream/SOURCE",
    "/api/mcp": "swapper has no help agent. `swapper doctor` checks a set-up",
    "/api/tailcat": "swapper has no tunnel. Reach it through a VPN, or over HTTPS with apiKeys",
    "/api/captures/{rest:path}": "swapper keeps no captures of requests or replies",
    "/api/metrics/{rest:path}": f"swapper lacks llama-swap's activity tables. {_NO_FIGURES}",
    "/api/performance": f"swapper keeps no history of the machine's load. {_NO_FIGURES}",
    "/api/hardware": "swapper has no list of the hardware. /api/status shows each device's memory",
}


async def running(request: Request) -> Response:
    runtime = runtime_of(request)
    rows = []
    for model, port, phase in runtime.view.processes():
        command = shell.join(word.replace(PORT, str(port)) for word in model.cmd)
        proxy = runtime.config.redact(model.proxy.replace(PORT, str(port)))
        process = {"model": model.id, "state": phase, "cmd": runtime.config.redact(command)}
        about = {"ttl": int(model.ttl or 0), "name": model.name, "description": model.description}
        rows.append({**process, "proxy": proxy, **about})
    return json_response({"running": rows})


async def unload_all(request: Request) -> Response:
    await runtime_of(request).commands.unload()
    return json_response({"msg": "ok"}) if request.method == "POST" else PlainTextResponse("OK")


async def pause(request: Request) -> Response:
    """swapper's own pause, which drains. As in llama-swap, a restart ends it."""
    await runtime_of(request).commands.pause(None, outlasts_restart=False)
    return json_response({"paused": True})


async def resume(request: Request) -> Response:
    await runtime_of(request).commands.resume()
    return json_response({"paused": False})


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


def _absent(path: str, why: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise Refusal("not_found", f"{why}.")

    return Route(path, refuse, methods=["GET", "POST", "DELETE"])


routes = [
    Route("/running", running),
    Route("/unload", unload_all),
    Route("/api/models/unload", unload_all, methods=["POST"]),
    Route("/api/models/pause", pause, methods=["POST"]),
    Route("/api/models/resume", resume, methods=["POST"]),
    Route("/api/profiles", list_profiles),
    Route("/api/profiles/active", activate_profile, methods=["PUT"]),
    Route("/api/inflight/{number}/cancel", cancel, methods=["POST"]),
    Route("/api/version", version),
    *(_absent(path, why) for path, why in _ABSENT.items()),
]
