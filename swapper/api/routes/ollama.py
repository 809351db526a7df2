"""Ollama's routes that run a model."""

from dataclasses import replace
from urllib.parse import quote as percent_encoded

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from swapper.api.context import Context, context_of
from swapper.api.dialects import json_response
from swapper.api.dialects.body import Body
from swapper.api.dialects.ollama import GENERATING, Generate, Ollama
from swapper.api.dialects.ollama_requests import (
    OPTIONS,
    OllamaRequest,
    TextRequest,
    Traits,
    in_lower_case,
)
from swapper.api.guards.limits import off_loop, read_json
from swapper.api.guards.roles import caller_of, check_is_admin, open_to
from swapper.api.relay.outbound import Outbound
from swapper.api.routes import ollama_managing
from swapper.api.routes.inference import find_target, relay_anywhere
from swapper.api.routes.ollama_description import capabilities_of
from swapper.api.routes.ollama_listing import check_is_named
from swapper.api.routes.ollama_v1 import without_webp
from swapper.config.types import Model
from swapper.engines import engine_for, thinking
from swapper.errors import Refusal, quote

MOST_REPORTED = 1000


@open_to("user", "node")
async def generate(request: Request) -> ASGIApp:
    body = await off_loop(request, in_lower_case, await read_json(request))
    body = await without_webp(request, body)
    asked = await off_loop(request, TextRequest.of, body)
    dialect = GENERATING[request.scope["path"]]
    if not isinstance(dialect, Generate):  # where Ollama says that there is no such model
        check_is_named(request, asked.model)
    return await run_model(request, dialect, body, asked)


async def run_model(request: Request, dialect: Ollama, body: Body, asked: OllamaRequest) -> ASGIApp:
    """Relay the request to its model. An empty one only loads or unloads that."""
    context = context_of(request)
    path = request.scope["path"]
    caller = caller_of(request)
    ttl = asked.ttl if caller.is_admin else None
    outbound = Outbound("POST", path, b"", request.scope["headers"], body, dialect, ttl=ttl)
    name, target = await find_target(request, outbound, asked.model)
    own = (
        target if isinstance(target, Model) and target.id in context.runtime.config.models else None
    )
    if asked.is_empty:
        reason = "unload" if asked.ttl == 0 else "load"
        if reason == "unload":
            check_is_admin(request, "Unloading a model")
        if own and ttl == 0:
            await context.runtime.commands.unload(own.id)
        elif own:
            await context.runtime.commands.load(own, ttl, caller.owner)
        return json_response(dialect.empty_reply(asked.model or name, reason))
    ignored = _ignored(context, body, asked, own)
    if ttl != asked.ttl:
        ignored["keep_alive"] = "only an admin's key decides how long a model stays"
    if own and isinstance(asked, TextRequest):
        traits, lost = await _fitted(context, dialect, asked, own)
        outbound.dialect = replace(dialect, traits=traits)
        ignored |= lost
    if ignored:
        outbound.reply_headers.append((b"x-swapper-ignored", _report(context, target.id, ignored)))
    return await relay_anywhere(request, outbound, asked.model, name, target)


def _ignored(
    context: Context, body: Body, asked: OllamaRequest, model: Model | None
) -> dict[str, str]:
    """The fields and options that will have no effect, with the reason."""
    options = {name: value for name, value in (asked.options or {}).items() if value is not None}
    fields = body.fields.keys() - set(asked.__struct_fields__)
    ignored = dict.fromkeys(sorted(fields), "swapper doesn't know it")
    for name in options.keys() - {*OPTIONS, "num_ctx"}:
        ignored[name] = "it is no sampling option. Set its flag in the model's `args` or `cmd`"
    if model and isinstance(wanted := options.get("num_ctx"), int | float):
        has = context.runtime.view.model(model.id).context()
        if has and wanted > has:
            ignored["num_ctx"] = f"its context is {has}. Raise that in the config"
    return ignored | asked.without_effect()


async def _fitted(
    context: Context, dialect: Ollama, asked: TextRequest, model: Model
) -> tuple[Traits, dict[str, str]]:
    """The model's traits, and what it will ignore. Raises Refusal for what would be lost on it."""
    traits = Traits(model.prompt_defaults)
    kind = context.runtime.view.model(model.id).kind()
    if model.found_at and kind not in ("chat", None):
        what = "generate" if isinstance(dialect, Generate) else "chat"
        raise _unable(model, what, "Choose a model that writes text")
    if not (asked.think or asked.tools or asked.all_images):
        return traits, {}
    about = await run_sync(engine_for(model).about)
    can = capabilities_of(model, about, kind)
    if asked.all_images and model.found_at and "vision" not in can:
        raise _unable(model, "images", "Choose a model that has a projector")
    if not about.template:
        return traits, {}
    if asked.tools and "tools" not in can:
        raise _unable(model, "tools", "Choose another model, or give it a template that has them")
    traits = replace(traits, levels=thinking.choices_in(about.template).levels)
    if asked.think and "thinking" not in can:
        return traits, {"think": "its chat template has no such thing"}
    if isinstance(asked.think, str) and asked.think and not asked.level(traits):
        levels = ", ".join(traits.levels or ["none"])
        return traits, {"think": f"it thinks as it does by default. Its levels are: {levels}"}
    return traits, {}


def _unable(model: Model, what: str, fix: str) -> Refusal:
    """Clients look for these words of Ollama's."""
    return Refusal("invalid_request", f"{quote(model.id)} does not support {what}. {fix}.")


def _report(context: Context, model: str, ignored: dict[str, str]) -> bytes:
    """In the log only once, as clients send the same with every request."""
    shown = {name[:40]: ignored[name] for name in sorted(ignored)[:20]}
    for name, reason in shown.items():
        if (model, name) not in context.reported and len(context.reported) < MOST_REPORTED:
            context.reported.add((model, name))
            context.runtime.events.warn(f'{quote(name)} was ignored for "{model}": {reason}.')
    return ", ".join(map(percent_encoded, shown)).encode()


routes = [Route(path, generate, methods=["POST"]) for path in GENERATING]
routes += ollama_managing.routes
