"""The models in Ollama's store, read in place. It blocks."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from swapper.config.sections import Discovered, PromptDefaults
from swapper.engines.llama.command import from_ollama
from swapper.engines.llama.gguf import Header
from swapper.engines.thinking import can_think
from swapper.models import go_syntax, go_to_jinja, ollama_manifests, walking
from swapper.models.ollama_manifests import DEFAULT_HOST, OLD_TREE, Place, Stored
from swapper.models.scan import Found, read_gguf
from swapper.system.file_system import how_to_get_into
from swapper.system.storage import nearest_visible

# Under this name Ollama keeps a converted file safe from the clean-up of its older versions.
_KEEPSAKE = re.compile(r"llamacpp:[0-9a-f]{12,}")
_FETCH_AGAIN = "Fetch the same model with `swapper pull`"


class _Message(msgspec.Struct):
    role: str
    content: str = ""


class _Config(msgspec.Struct):
    renderer: str = ""  # code of Ollama's that lays out the prompt, in place of a template


def read(root: Path, notes: list[str]) -> tuple[list[Found], dict[str, str]]:
    """The store's models, and the reason for each that can't be served."""
    if fix := why_closed(root):
        notes.append(f"Skipped {root}: it can't be read (Permission denied). {fix}")
        return [], {}
    found = []
    unusable = {}
    for place, path in ollama_manifests.entries(root, notes).items():
        names = _names(place)
        # It is the same in both trees, so that a model keeps its names when Ollama moves it.
        owner = str(walking.real(root).joinpath(OLD_TREE, *place))
        try:
            found.append(replace(_best_model(path, names, notes), owner=owner))
        except (msgspec.DecodeError, RecursionError):
            unusable[names[0]] = "its manifest or settings are damaged. Pull it again in Ollama"
        except ValueError as reason:
            unusable[names[0]] = str(reason)
        except OSError as error:
            unusable[names[0]] = f"one of its files can't be read ({error.strerror})"
    named = [one for one in found if not _KEEPSAKE.fullmatch(one.names[0])]
    files = {one.model.path for one in named}
    return named + [one for one in found if one.model.path not in files], unusable


def why_closed(root: Path) -> str:
    """How this user can get to read the store. Empty if it can, or if there is none."""
    folder = nearest_visible(root)
    if os.access(folder, os.R_OK | os.X_OK) or not walking.is_folder(folder):
        return ""
    return f"To serve Ollama's models, {how_to_get_into(folder)}."


def _names(place: Place) -> tuple[str, ...]:
    """As short as Ollama shows it, and then without the tag `latest`."""
    *parts, tag = place
    if parts[0] == DEFAULT_HOST:
        parts = parts[2:] if parts[1] == "library" else parts[1:]
    name = "/".join(parts)
    return (f"{name}:{tag}", name) if tag == "latest" else (f"{name}:{tag}",)


def _best_model(entry: Path, names: tuple[str, ...], notes: list[str]) -> Found:
    """Of the first manifest that llama.cpp can run. With none, it raises the first one's fault."""
    choices = ollama_manifests.read(entry).choices
    faults: list[Exception] = []
    for stored in (choice for choice in choices if choice.files("model")):
        try:
            return _model(stored, entry, names, notes)
        except (ValueError, OSError) as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    if not choices:
        raise ValueError("none of its files is on this machine. Pull it again in Ollama")
    raise ValueError("it has no GGUF file, as it runs in Ollama's cloud or its own engine")


def _model(stored: Stored, entry: Path, names: tuple[str, ...], notes: list[str]) -> Found:
    model = read_gguf(stored.files("model")[0])
    projector = next(map(read_gguf, stored.files("projector")), None)
    for file in filter(None, (model, projector)):
        if reason := from_ollama.why_unloadable(file.header):
            raise ValueError(f"{reason}. {_FETCH_AGAIN}")
    parameters = msgspec.json.decode(stored.text("params") or "{}", type=dict[str, Any])
    messages = msgspec.json.decode(stored.text("messages") or "[]", type=list[_Message])
    has_renderer = msgspec.json.decode(stored.config(), type=_Config).renderer
    template = "" if has_renderer else stored.text("template") or stored.text("prompt")
    defaults = PromptDefaults(
        system=stored.text("system"),
        messages=tuple((message.role, message.content) for message in messages),
        stop=msgspec.convert(parameters.get("stop") or (), tuple[str, ...]),
        template=template,
        manifest=str(entry),
    )
    args = from_ollama.arguments(model.header, parameters, stored.files("adapter"))
    try:
        args += _template_arguments(template, model.header)
    except go_syntax.TemplateError as reason:
        notes.append(f"{names[0]} has its file's chat template, and not its TEMPLATE: {reason}.")
    context = msgspec.convert(parameters.get("num_ctx"), int | None)
    settings = Discovered(context=from_ollama.context_for(model.header, context), args=args)
    return Found(model, projector, names, settings, defaults)


def _template_arguments(template: str, header: Header) -> tuple[str, ...]:
    """The file's own template wins if it has tools or thinking, which llama.cpp parses by it."""
    own = str(header.metadata.get("tokenizer.chat_template", ""))
    if not template or "tools" in own or can_think(own):
        return ()
    return from_ollama.template_arguments(go_to_jinja.translate(go_syntax.parse(template)))
