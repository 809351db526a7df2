"""The models that are on this machine already, under the names that their owners use. It blocks."""

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swapper.engines.llama import hub
from swapper.models import ollama_store, pulled, quants
from swapper.models.scan import Found, newest_revisions, read_file
from swapper.system.storage import cache_home, hub_cache

_OLLAMA_SERVICE = (Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama"))
_FLAT = re.compile(r"([^_]+)_(.+?(?i:gguf)|[^_]+)_(.+\.gguf)")  # llama.cpp's older cache

Repository = tuple[str, Mapping[str, Path]]  # its name, and its files by their names in it


@dataclass
class Stock:
    models: list[Found] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)  # with the reason

    def add(self, repository: Repository, only: Collection[str] | None = None) -> None:
        name, files = repository
        for quant, (first, *_) in quants.by_quant(files).items():
            if only is None or quant in only:
                try:
                    self._add(f"{name}:{quant}", files, first)
                except ValueError as reason:
                    self.unusable[f"{name}:{quant}"] = str(reason)

    def _add(self, name: str, files: Mapping[str, Path], first: str) -> None:
        if (model := read_file(files[first])) and model.header.architecture != "clip":
            beside = quants.projector_of(first, files)
            projector = read_file(files[beside]) if beside else None
            self.models.append(Found(model, projector, (name, name.replace(":UD-", ":"))))


def read(*, everything: bool) -> Stock:
    """What swapper has pulled, and with `everything` what other programs have."""
    stock, own = Stock(), defaultdict(list)
    for record in pulled.read_all():
        own[Path(record.folder)].append(record.quant)
    for folder, only in own.items():
        stock.add(_in_hub_cache(folder), only)
    for repository in _repositories() if everything else ():
        stock.add(repository)
    first = {found.names[0].lower(): found for found in reversed(stock.models)}
    counts = Counter(name.partition(":")[0] for name in first)
    stock.models = [
        replace(found, names=(*found.names, found.names[0].partition(":")[0]))
        if counts[name.partition(":")[0]] == 1
        else found
        for name, found in sorted(first.items())
    ]
    for root in ollama_roots() if everything else ():
        models, unusable = ollama_store.read(root)
        stock.models += models
        stock.unusable |= unusable
    return stock


def ollama_roots() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).absolute()]
    return [Path.home() / ".ollama/models", *_OLLAMA_SERVICE]


def _repositories() -> Iterator[Repository]:
    llama_cache = Path(os.environ.get("LLAMA_CACHE") or cache_home().with_name("llama.cpp"))
    for cache in dict.fromkeys([hub_cache(os.environ), hub.cache_folder(os.environ)]):
        yield from map(_in_hub_cache, sorted(cache.absolute().glob("models--*--*")))
    flat: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for cache in (llama_cache.absolute(), Path.home() / "Library/Caches/llama.cpp"):
        for path in sorted(cache.glob("*.gguf")):
            parts = _FLAT.fullmatch(path.name)
            name, file = (f"{parts[1]}/{parts[2]}", parts[3]) if parts else (path.stem, path.name)
            flat[name][file] = path
    yield from flat.items()
    for root in _lm_studio_roots():
        for folder in sorted(root.glob("*/*/")):
            files = {str(path.relative_to(folder)): path for path in folder.rglob("[!.]*.gguf")}
            yield str(folder.relative_to(root)), files


def _in_hub_cache(folder: Path) -> Repository:
    snapshots, files = folder / "snapshots", {}
    with contextlib.suppress(OSError):
        found = newest_revisions(snapshots)
        files = {"/".join(path.relative_to(snapshots).parts[1:]): path for path in found}
    return folder.name.removeprefix("models--").replace("--", "/"), files


def _lm_studio_roots() -> list[Path]:
    homes = Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"
    roots = [home / "models" for home in homes]
    for home in homes:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            roots.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
    return roots
