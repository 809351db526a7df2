"""Ollama's routes that describe the server and its models. None loads anything."""

import hashlib
import json
import re

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swapper import __version__
from swapper.api.context import Context, context_of, permitted_name
from swapper.api.dialects import json_response
from swapper.api.dialects.base import Json
from swapper.api.dialects.ollama import PREFIX, timestamp
from swapper.api.dialects.ollama_requests import OllamaRequest
from swapper.api.guards.limits import read_json
from swapper.api.guards.roles import caller_of, open_to
from swapper.api.routes.listing import listed_models
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.base import About
from swapper.system.devices import HOST
from swapper.telemetry.status import CloudStatus, ModelStatus

API_VERSION = "0.24.0"  # the Ollama that it is tested against; some clients refuse a low one
FOREVER = 100 * 365 * 86400  # as the `ollama` command shows it
_THINKS = re.compile(r"enable_thinking|reasoning_effort|reasoning_content|<think>|\[THINK\]")


def capabilities_of(model: Model, about: About, kind: str | None) -> list[str]:
    said = model.capabilities
    if kind not in ("chat", None):
        return ["embedding"] * (kind == "embedding")
    able = {
        "completion": True,
        "tools": said.tools or "tools" in about.template or not about.template,
        "insert": "tokenizer.ggml.fim_suf_token_id" in about.metadata
        or "coder" in model.id.lower(),
        "vision": about.has_projector or "image" in said.inputs,
        "thinking": _THINKS.search(about.template),
    }
    return [name for name, has in able.items() if has]


async def _model_behind(context: Context, name: str) -> tuple[Model, About]:
    """Of a selector it is the first target, and of another machine's model little is known."""
    model = context.runtime.config.find(context.names.targets(name)[0])
    return (model, await run_sync(engine_for(model).about)) if model else (Model(id=name), About())


def _details(about: About) -> Json:
    family = str(about.metadata.get("general.architecture", ""))
    count = about.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else ""
    return {
        "parent_model": "",
        "format": "gguf" if about.metadata else "",
        "family": family,
        "families": [family] if family else None,
        "parameter_size": size,
        "quantization_level": about.quantisation or "unknown",
    }


def _entry(name: str, about: About) -> Json:
    digest = hashlib.sha256(f"{name} {about.size} {about.modified_at}".encode()).hexdigest()
    facts = {"size": about.size, "digest": digest, "details": _details(about)}
    return {"name": name, "model": name, **facts}


@open_to("user")
async def tags(request: Request) -> Response:
    context = context_of(request)
    models = []
    for name in await listed_models(request):
        _, about = await _model_behind(context, name)
        modified_at = timestamp(about.modified_at or context.started_at)
        models.append(_entry(name, about) | {"modified_at": modified_at})
    return json_response({"models": models})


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
    _, about = await _model_behind(context, model.id)
    # The `ollama` command shows the ratio of the two sizes as the share that runs on the GPU.
    is_all_on_gpus = on_gpus >= about.size > 0
    return _entry(model.id, about) | {
        "size": on_gpus if is_all_on_gpus else sum(model.memory.values()),
        "size_vram": on_gpus,
        "expires_at": timestamp(expires),
        "context_length": model.context or 0,
    }


@open_to("user")
async def show(request: Request) -> Response:
    context = context_of(request)
    asked = OllamaRequest.of(await read_json(request))
    listed = await listed_models(request)
    name = permitted_name(request, context.names.as_in_ollama(asked.model or asked.name or ""))
    if (preferred := context.runtime.config.preferred_by_warm(name)) is not None:
        name = context.names.warmest(preferred, 0, caller_of(request))
    if name not in listed and not context.runtime.config.destination(name):
        raise context.names.unknown(name)
    model, about = await _model_behind(context, name)
    entry = listed.get(name) or listed.get(model.id, {})
    tokens = entry.get("context_length")
    defaults = model.prompt_defaults
    can = capabilities_of(model, about, entry.get("swapper", {}).get("kind"))
    info = {key: v for key, v in about.metadata.items() if not key.startswith("tokenizer.")}
    architecture = info.setdefault("general.architecture", "unknown")
    info["general.parameter_count"] = about.parameters
    info |= {f"{architecture}.context_length": tokens} if tokens else {}
    settings = [*([("num_ctx", tokens)] if tokens else []), *about.sampling.items()]
    settings += [("stop", json.dumps(text, ensure_ascii=False)) for text in defaults.stop]
    parameters = [f"{name:30} {value}" for name, value in settings]
    texts = [f'SYSTEM """{defaults.system}"""'] if defaults.system else []
    texts += [f'MESSAGE {role} """{text}"""' for role, text in defaults.messages]
    return json_response(
        {
            "modelfile": "\n".join(
                [f"FROM {model.id}", *texts, *(f"PARAMETER {row}" for row in parameters)]
            ),
            "parameters": "\n".join(parameters),
            # Continue fills in the middle only if it finds this word of Ollama's templates.
            "template": about.template + "{# .Suffix #}" * ("insert" in can),
            "system": defaults.system,
            "messages": [{"role": role, "content": text} for role, text in defaults.messages],
            "details": _details(about),
            "model_info": caller_of(request).sees(info, model.id),
            "capabilities": can,
            "modified_at": timestamp(about.modified_at or context.started_at),
        }
    )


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
