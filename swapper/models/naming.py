"""Names for model files, and which projector belongs to which. Pure."""

import re
from collections.abc import Sequence
from pathlib import Path

from swapper.engines.llama.gguf import GgufFile

_QUANTISATION = re.compile(r"[-._](ud-|i1-)?(i?q\d(_\w+)?|b?f16|f32|mxfp4(_moe)?)$", re.IGNORECASE)
_LLAVA = ("mlp", "ldp", "ldpv2")  # projectors that state CLIP's own size, and not the model's


def _stem(path: Path) -> str:
    return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)


def _folders(path: Path) -> list[str]:
    """Those that say something about the model, the nearest first."""
    for parent in path.parents:
        if parent.name.startswith("models--"):
            return parent.name.split("--")[:0:-1]
    return [parent.name for parent in path.parents if parent.name]


def _tidy(name: str) -> str:
    return re.sub(r"[^\w.+/-]+", "-", name).strip("-") or "model"


def ids_for(path: Path) -> tuple[str, ...]:
    """From the shortest name to one that hardly any other file has."""
    stem = _stem(path)
    folders = _folders(path)
    generic = re.fullmatch(r"(ggml-)?model(.*)", stem, re.IGNORECASE)
    if generic and folders and not _QUANTISATION.sub("", generic[2]):
        stem = re.sub(r"[-_]gguf$", "", folders.pop(0), flags=re.IGNORECASE) + generic[2]
    elif folders and folders[0].lower().endswith("gguf"):  # a repository, which repeats the name
        folders = folders[1:] + folders[:1]
    depths = range(len(folders) + 1)
    return tuple(_tidy("/".join([*folders[:depth][::-1], stem])) for depth in depths)


def short_aliases(name: str) -> list[str]:
    """The name in lower case, and that without its quantisation."""
    return sorted({name.lower(), _QUANTISATION.sub("", name).lower()} - {name})


def _family(path: Path) -> str:
    name = _QUANTISATION.sub("", "-" + _stem(path))
    return re.sub(r"mmproj|model|[^a-z0-9]", "", name.lower())


def are_alike(one: Path, other: Path) -> bool:
    """Whether two files lie together and are named as quantisations of one model."""
    return one.parent == other.parent and _family(one) == _family(other)


def projects_into(projector: GgufFile, model: GgufFile) -> bool:
    """Whether the two have the same embedding size, as far as the projector tells."""
    if projector.header.get("projector_type") in _LLAVA:
        return True
    width = model.header.number("embedding_length")
    return projector.header.number("vision.projection_dim", width) == width


def projector_for(
    model: GgufFile, models: Sequence[GgufFile], projectors: Sequence[GgufFile]
) -> GgufFile | None:
    """One beside it whose name has the model's. One without a name goes to a lone family."""
    folder = model.path.parent
    family = _family(model.path)
    if _QUANTISATION.fullmatch("-" + folder.name):  # split files sit in a folder per quantisation
        folder = folder.parent
    width = model.header.number("embedding_length")
    nearby = [p for p in projectors if p.path.parent in (folder, model.path.parent)]
    nearby = [p for p in nearby if projects_into(p, model)]
    named = [p for p in nearby if _family(p.path) and family.startswith(_family(p.path))]
    beside = [other for other in models if other.path.parent == model.path.parent]
    families = {_family(other.path) for other in beside}
    rivals = {_family(m.path) for m in beside if m.header.number("embedding_length") == width}
    fitting = [p for p in nearby if not _family(p.path) and len(rivals) == 1]
    if len(families) > 1:  # then only its size can tell whose it is
        fitting = [p for p in fitting if p.header.get("projector_type") not in _LLAVA]
    elif not fitting:
        fitting = [p for p in nearby if p.path.parent == model.path.parent]
    return min(named or fitting, key=lambda p: "f16" not in p.path.name.lower(), default=None)
