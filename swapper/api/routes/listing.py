"""GET /v1/models, in llama-swap's shape. Front ends poll it, so it never loads anything."""

from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import Context, context_of
from swapper.api.dialects import json_response
from swapper.api.dialects.base import Json
from swapper.api.guards.prefixes import is_for_ollama
from swapper.api.guards.roles import caller_of, open_to
from swapper.cluster.overview import remote_models
from swapper.cluster.state import Offer
from swapper.config.listed import Listed
from swapper.config.sections import Advertised, Selector
from swapper.config.types import Model, PeerModel, is_pattern

# As OpenRouter, Groq, vLLM and Anthropic name it. llama-server has `meta.n_ctx`.
_CONTEXT_FIELDS = ("context_length", "context_window", "max_model_len", "max_input_tokens")


def _entry(name: str, loaded: bool, meta: Json, about: Model | Selector | None = None) -> Json:
    entry: Json = {
        "id": name,
        "object": "model",
        "owned_by": "llama-swap",  # clients tell by this that `status` and `meta` are there
        "status": {"value": "loaded" if loaded else "unloaded"},
        "meta": {"llamaswap": (about.metadata if about else {}) | meta},
    }
    words = {"name": about.name, "description": about.description} if about else {}
    entry |= {field: text.strip() for field, text in words.items() if text.strip()}
    return entry


def _peer_entry(model: PeerModel) -> Json:
    """With what the peer's own list says, if it has been asked."""
    listed = model.listed or Listed(id=model.name)
    meta = {**listed.metadata, "type": "peer", "peerID": model.peer_id}
    entry = _entry(model.id, False, meta)
    entry["name"] = f"{model.peer_id}: {listed.name or listed.id}"
    entry["owned_by"] = listed.owner or entry["owned_by"]
    if listed.description:
        entry["description"] = listed.description
    if listed.status:
        entry["status"]["value"] = listed.status
    return entry | _capabilities(listed.capabilities)


def _capabilities(can: Advertised) -> Json:
    architecture: Json = {"input_modalities": can.inputs, "output_modalities": can.outputs}
    if can.inputs and can.outputs:
        architecture["modality"] = f"{'+'.join(can.inputs)}->{'+'.join(can.outputs)}"
    abilities = {
        "vision": "image" in can.inputs,
        "audio_transcriptions": "audio" in can.inputs and "text" in can.outputs,
        "audio_speech": "text" in can.inputs and "audio" in can.outputs,
        "image_generation": "text" in can.inputs and "image" in can.outputs,
        "image_to_image": "image" in can.inputs and "image" in can.outputs,
        "function_calling": can.tools,
        "reranker": can.reranker,
        "embeddings": can.embeddings,
        "decisions": "decisions" in can.outputs,
    }
    fields = {
        "architecture": {name: value for name, value in architecture.items() if value},
        "capabilities": {name: True for name, has in abilities.items() if has},
        "supported_parameters": ["tools", "tool_choice"] * can.tools,
    }
    return {name: value for name, value in fields.items() if value}


def _entries(context: Context, elsewhere: dict[str, Offer]) -> Iterator[Json]:
    runtime = context.runtime
    config = runtime.config

    def is_loaded(name: str) -> bool:
        models = filter(None, map(config.find, context.names.targets(name)))
        return any(runtime.view.model(model.id).is_serving for model in models)

    for name, peer_model in config.peer_models.items():
        if name == peer_model.id:
            yield _peer_entry(peer_model)
    for name, offer in elsewhere.items():
        if not offer.unlisted and name not in config.models:
            yield _entry(name, offer.state == "ready", {"type": "model"})
    for name, model in config.models.items():
        if model.unlisted:
            continue
        can = runtime.view.model(name).advertised()
        aliases = [alias for alias in model.aliases if not is_pattern(alias)]
        for alias in aliases if config.include_aliases_in_list else ():
            if alias not in config.models:
                entry = _entry(alias, is_loaded(name), {"type": "alias", "modelID": name}, model)
                yield entry | _capabilities(can)
        meta: Json = {"type": "model"} | ({"aliases": aliases} if aliases else {})
        is_ready_elsewhere = name in elsewhere and elsewhere[name].state == "ready"
        yield _entry(name, is_loaded(name) or is_ready_elsewhere, meta, model) | _capabilities(can)
    for name, selector in config.selectors.items():
        if not selector.unlisted:
            meta = {"type": "selector", "strategy": selector.strategy, "targets": selector.targets}
            yield _entry(name, is_loaded(name), meta, selector)
    for name, target in context.names.pins.items():
        if target and name not in config.models and name not in config.selectors:
            yield _entry(name, is_loaded(name), {"type": "profile"})


def _with_abilities(entry: Json, context: Context, elsewhere: dict[str, Offer]) -> Json:
    """A name that stands for several models has the least of their contexts."""
    config = context.runtime.config
    view = context.runtime.view
    name = entry["id"]
    found: list[tuple[int | None, str | None]] = []
    for target in context.names.targets(name):
        if target in elsewhere:
            found.append((elsewhere[target].context, elsewhere[target].kind))
        model = config.destination(target, patterns=not found)
        if isinstance(model, Model):
            said = model.capabilities
            known = said.context if said.disable_auto else view.model(model.id).context()
            found.append((known, view.model(model.id).kind()))
        elif model and model.listed:
            found.append((model.listed.capabilities.context, None))
    if tokens := min((tokens for tokens, _ in found if tokens), default=None):
        entry |= dict.fromkeys(_CONTEXT_FIELDS, tokens)
        entry["meta"]["n_ctx"] = tokens
    kind = next((kind for _, kind in found if kind), None)
    default = config.find(config.default_model) if config.default_model else None
    is_default = name == (default.id if default else config.default_model)
    if name in config.models and entry["status"]["value"] == "unloaded":
        if view.model(name).state == "failed":
            entry["status"] |= {"failed": True, "exit_code": 1}
        elif view.model(name).state == "starting" or view.model(name).open_calls:
            entry["status"]["value"] = "loading"
    return entry | {"created": context.started_at, "swapper": {"kind": kind, "default": is_default}}


async def listed_models(request: Request, max_age: float = 0.5) -> dict[str, Json]:
    context = context_of(request)
    await context.runtime.peers.until_asked()
    await context.reloader.look_for_models(max_age)
    caller = caller_of(request)
    elsewhere = remote_models(context.node) if context.node else {}
    own = (e for e in _entries(context, elsewhere) if context.names.may_use(caller, e["id"]))
    entries = {entry["id"]: _with_abilities(entry, context, elsewhere) for entry in own}
    return {name: entries[name] for name in sorted(entries) if context.names.pins.get(name, name)}


@open_to("user")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": list((await listed_models(request)).values())})


@open_to("user")
async def get_model(request: Request) -> Response:
    context = context_of(request)
    name = request.path_params["name"]
    listed = await listed_models(request, max_age=0)
    if is_for_ollama(request):
        name = context.names.as_in_ollama(name)
    model = context.runtime.config.find(name)
    if (preferred := context.runtime.config.preferred_by_warm(name)) is not None:
        name = context.names.warmest(preferred, 0, caller_of(request))
        model = context.runtime.config.find(name)
    if entry := listed.get(name) or listed.get(model.id if model else name):
        return json_response(entry)
    raise context.names.unknown(name)


routes = [Route(path, list_models) for path in ("/v1/models", "/v1/models/")]
routes.append(Route("/v1/models/{name:path}", get_model))
