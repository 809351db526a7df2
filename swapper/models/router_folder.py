"""What llama.cpp's router serves from a --models-dir, so that its names work here too. It blocks.

It has a model for each file at the top and for each folder there, and goes by names alone. Where a
folder has several candidates, the order in which the file system lists them decides, as it does
there. Files that can't be used are passed over.
"""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from swapper.config.types import is_pattern
from swapper.engines.llama.gguf import GgufFile, shards
from swapper.models import walking
from swapper.models.kinds import Kind
from swapper.models.scan import read_file

_DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")


@dataclass(frozen=True)
class Listed:
    model: GgufFile
    projector: GgufFile | None = None
    draft: GgufFile | None = None


def read(place: Path) -> dict[str, Listed]:
    """By the router's names."""
    listed = {}
    for path in _in_listed_order(place):
        if walking.is_folder(path):
            if not path.name.startswith(".") and (one := _in_folder(path)):
                listed[path.name] = one
        elif found := _usable([path], [Kind.MODEL]):
            listed[path.name.replace(".gguf", "")] = Listed(found[0])
    return {name: one for name, one in listed.items() if name and not is_pattern(name)}


def _in_folder(folder: Path) -> Listed | None:
    paths = _in_listed_order(folder)
    named_as_drafts = [path for path in paths if path.name.startswith(_DRAFT_PREFIXES)]
    models = _usable(paths, [Kind.MODEL])
    main = [model for model in models if model.path not in named_as_drafts]
    if not main:
        return Listed(models[-1]) if models else None
    split = [model for model in main if "-00001-of-" in model.path.name]
    projectors = _usable(paths, [Kind.PROJECTOR])
    drafts = _usable(named_as_drafts, [Kind.DRAFT_HEAD, Kind.MODEL])
    return Listed((split or main)[-1], next(reversed(projectors), None), next(iter(drafts), None))


def _in_listed_order(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # the scan has noted it
        return []


def _usable(paths: Iterable[Path], kinds: Collection[Kind]) -> list[GgufFile]:
    files = []
    for path in paths:
        if path.suffix == ".gguf" and path == shards(path)[0]:
            with contextlib.suppress(ValueError):
                files.append(read_file(path, kinds))
    return [file for file in files if file]
