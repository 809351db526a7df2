"""The models that are on this machine already, under the names that their owners use. It blocks."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swapper.engines.llama.command import hub
from swapper.models import ollama_store, pulled, quants, revisions, walking
from swapper.models.pulled import Pulled
from swapper.models.revisions import Revision, Served
from swapper.models.scan import Found, read_file
from swapper.system.storage import cache_home, hub_cache

_OLLAMA_SERVICE = (Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama"))
_FLAT = re.compile(r"([^_]+)_(.+?(?i:gguf)|[^_]+)_(.+\.gguf)")  # llama.cpp's older cache


@dataclass
class Stock:
    models: list[Found] = field(default_factory=list)  # of two with one name, the better first
    unusable: dict[str, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)  # on anything else that was skipped
    roots: list[Path] = field(default_factory=list)  # the stores that were looked into


def read(*, everything: bool, served: Served | None = None) -> Stock:
    """What swapper has pulled, and with `everything` what other programs have."""
    reader = _Reader(served or {})
    stock = reader.stock
    for record in pulled.read_all(stock.notes):
        reader.read_pulled(record)
    if everything:
        llama_cache = Path(os.environ.get("LLAMA_CACHE") or cache_home().with_name("llama.cpp"))
        for cache in dict.fromkeys([hub_cache(os.environ), hub.cache_folder(os.environ)]):
            reader.read_hub_cache(cache.absolute())
        for cache in (llama_cache.absolute(), walking.home() / "Library/Caches/llama.cpp"):
            reader.read_flat_cache(cache)
        for root in _lm_studio_roots():
            reader.read_lm_studio(root)
    stock.models = _with_repository_names(stock)
    for root in ollama_roots() if everything else ():
        models, unusable = ollama_store.read(root, stock.notes)
        stock.roots.append(walking.real(root))
        stock.models += models
        stock.unusable |= unusable
    return stock


class _Reader:
    """Of the stores that go by Hugging Face's repositories."""

    def __init__(self, served: Served) -> None:
        self.stock = Stock()
        self._served = served
        self._seen: set[str] = set()  # owners

    def read_pulled(self, record: Pulled) -> None:
        """From the revision that it was pulled at, wherever main has gone since."""
        folder = Path(record.folder, "snapshots", record.commit)
        files = {name: folder / name for name in record.files}
        if files and not walking.is_gone(files[record.files[0]]):
            self._add_revision(record.name, Revision(record.commit, files), record.files[0])
            return
        found = revisions.read(Path(record.folder), self.stock.notes)
        if (first := _first_files(found).get(record.quant)) is None:
            return
        served = dict(self._served)
        holding = [revision for revision in found if first in revision.files]
        if record.commit:
            served[revisions.any_revision(holding[0].files[first])] = record.commit
        own = [r for r in holding if walking.real(r.files[first]).name in record.blobs]
        if revision := revisions.choose(first, own or found, served, self.stock.notes):
            self._add_revision(record.name, revision, first)

    def read_hub_cache(self, cache: Path) -> None:
        notes = self.stock.notes
        self.stock.roots.append(walking.real(cache))
        for folder in filter(revisions.is_repository, walking.children(cache, notes)):
            repository = folder.name.removeprefix("models--").replace("--", "/")
            found = revisions.read(folder, notes)
            for quant, first in _first_files(found).items():
                if revisions.any_revision(folder / "snapshots/any" / first) in self._seen:
                    continue
                if revision := revisions.choose(first, found, self._served, notes):
                    self._add_revision(f"{repository}:{quant}", revision, first)

    def read_flat_cache(self, cache: Path) -> None:
        repositories: defaultdict[str, dict[str, Path]] = defaultdict(dict)
        for path in walking.children(cache, self.stock.notes):
            if parts := _FLAT.fullmatch(path.name):
                repositories[f"{parts[1]}/{parts[2]}"][parts[3]] = path
            elif path.suffix == ".gguf":
                repositories[path.stem][path.name] = path
        self._add_repositories(cache, repositories)

    def read_lm_studio(self, root: Path) -> None:
        notes = self.stock.notes
        folders = walking.at_depth(root, 2, notes)
        repositories = {str(f.relative_to(root)): walking.gguf_files(f, notes) for f in folders}
        self._add_repositories(root, repositories)

    def _add_repositories(self, root: Path, repositories: Mapping[str, Mapping[str, Path]]) -> None:
        real_root = walking.real(root)
        self.stock.roots.append(real_root)
        for repository, files in repositories.items():
            for quant, (first, *_) in quants.by_quant(files).items():
                owner = str(real_root / files[first].relative_to(root))
                self._add(f"{repository}:{quant}", files, first, owner, "")

    def _add_revision(self, name: str, revision: Revision, first: str) -> None:
        owner = revisions.any_revision(revision.files[first])
        self._add(name, revision.files, first, owner, revision.commit)

    def _add(
        self, name: str, files: Mapping[str, Path], first: str, owner: str, commit: str
    ) -> None:
        if owner in self._seen:
            return
        self._seen.add(owner)
        beside = quants.projector_of(first, files)
        try:
            model = read_file(files[first])
            projector = read_file(files[beside]) if beside else None
        except ValueError as reason:
            self.stock.unusable[name] = str(reason)
            return
        if model and model.header.architecture != "clip":
            names = quants.spellings(name)
            self.stock.models.append(Found(model, projector, names, owner=owner, revision=commit))


def _first_files(found: list[Revision]) -> dict[str, str]:
    """The name of each model's first file, by its quantisation."""
    names = {name for revision in found for name in revision.files}
    return {quant: parts[0] for quant, parts in quants.by_quant(names).items()}


def _with_repository_names(stock: Stock) -> list[Found]:
    """In order. A repository with only one model, usable or not, lends it its name."""
    quants_of = defaultdict(set)
    for name in (*(found.names[0] for found in stock.models), *stock.unusable):
        repository, _, quant = name.lower().partition(":")
        quants_of[repository].add(quant)
    models = []
    for found in sorted(stock.models, key=lambda found: found.names[0].lower()):
        repository = found.names[0].partition(":")[0]
        if len(quants_of[repository.lower()]) == 1:
            found = replace(found, names=(*found.names, repository))
        models.append(found)
    return models


def ollama_roots() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).absolute()]
    return [walking.home() / ".ollama/models", *_OLLAMA_SERVICE]


def _lm_studio_roots() -> list[Path]:
    homes = walking.home() / ".lmstudio", walking.home() / ".cache/lm-studio"
    roots = [home / "models" for home in homes]
    for home in homes:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            roots.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
    return roots
