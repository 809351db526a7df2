"""The models in Ollama's store, read in place. It blocks."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from swapper.config.sections import Discovered, PromptDefaults
from swapper.engines.llama.command import from_ollama
from swapper.models import walking
from swapper.models.scan import Found, read_gguf

_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_DIGEST = re.compile(r"sha256[:-][0-9a-f]{64}")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


class _Message(msgspec.Struct):
    role: str
    content: str = ""


def read(root: Path, notes: list[str]) -> tuple[list[Found], dict[str, str]]:
    """The store's models, and the reason for each that can't be served."""
    found = []
    unusable = {}
    for path in walking.at_depth(root / "manifests", 4, notes):
        host, namespace, model, tag = path.parts[-4:]
        place = [host, namespace][
            (host == _DEFAULT_PLACE[0]) + ((host, namespace) == _DEFAULT_PLACE) :
        ]
        name = "/".join([*place, model])
        try:
            one = _model(root, path, (f"{name}:{tag}", *[name] * (tag == "latest")))
            found.append(replace(one, owner=str(walking.real(root) / path.relative_to(root))))
        except msgspec.DecodeError:
            unusable[f"{name}:{tag}"] = (
                "its manifest or settings are damaged. Pull it again in Ollama"
            )
        except ValueError as reason:
            unusable[f"{name}:{tag}"] = str(reason)
        except OSError as error:
            unusable[f"{name}:{tag}"] = f"one of its files can't be read ({error.strerror})"
    return found, unusable


def _model(root: Path, manifest: Path, names: tuple[str, ...]) -> Found:
    blobs: dict[str, list[Path]] = {}
    for layer in msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers or ():
        if _DIGEST.fullmatch(layer.digest):
            kind = layer.media_type.rpartition(".")[2]
            blobs.setdefault(kind, []).append(root / "blobs" / layer.digest.replace(":", "-"))
    if "model" not in blobs:
        raise ValueError("it has no GGUF file, as it runs in Ollama's cloud or its own engine")
    model = read_gguf(blobs["model"][0])
    if reason := from_ollama.why_unloadable(model.header):
        raise ValueError(f"{reason}. Fetch the same model with `swapper pull`")

    def last(kind: str, default: bytes) -> bytes:
        return blobs[kind][-1].read_bytes() if kind in blobs else default

    parameters = msgspec.json.decode(last("params", b"{}"), type=dict[str, Any])
    messages = msgspec.json.decode(last("messages", b"[]"), type=list[_Message])
    defaults = PromptDefaults(
        system=last("system", b"").decode(errors="replace"),
        messages=tuple((message.role, message.content) for message in messages),
        stop=msgspec.convert(parameters.get("stop") or (), tuple[str, ...]),
    )
    args = from_ollama.arguments(parameters, blobs.get("adapter", []))
    settings = Discovered(context=msgspec.convert(parameters.get("num_ctx"), int | None), args=args)
    projector = read_gguf(blobs["projector"][0]) if "projector" in blobs else None
    return Found(model, projector, names, settings, defaults)
