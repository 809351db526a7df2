"""The models that are on this machine already, under the names that their owners use. It blocks."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from swapper.engines.llama.command import hub
from swapper.engines.llama.gguf import header_if_readable, shards
from swapper.models import ollama_store, pulled, quants, revisions, walking
from swapper.models.kinds import Kind, kind_of
from swapper.models.pulled import Pulled
from swapper.models.revisions import Revision, Served
from swapper.models.scan import Found, read_file
from swapper.system.storage import homes

_OLLAMA_SERVICE = homes.of_ollamas_service()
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
        usual, *others = homes.of_llama_cpp(walking.home())
        llama_cache = Path(os.environ.get("LLAMA_CACHE") or usual)
        for cache in dict.fromkeys([pulled.cache(), hub.cache_folder(os.environ).absolute()]):
            reader.read_hub_cache(cache)
        for cache in (llama_cache.absolute(), *others):
            reader.read_flat_cache(cache)
        reader.read_lm_studio()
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
            self._add_revision(record.name, Revision(record.commit, files), record.files[0], record)
            return
        found = revisions.read(Path(record.folder), self.stock.notes)
        files = _all_files(found)
        models = quants.by_quant(files, _kinds(files))
        tags = quants.matching(record.quant, models)
        if len(tags) != 1:
            return
        for first, *_ in quants.copies(models[tags[0]][0], files):
            served = dict(self._served)
            if record.commit:
                served[revisions.any_revision(files[first])] = record.commit
            holding = [revision for revision in found if first in revision.files]
            own = [r for r in holding if walking.real(r.files[first]).name in record.blobs]
            if revision := revisions.choose(first, own or found, served, self.stock.notes):
                self._add_revision(record.name, revision, first, record)

    def read_hub_cache(self, cache: Path) -> None:
        notes = self.stock.notes
        self.stock.roots.append(walking.real(cache))
        for folder in filter(revisions.is_repository, walking.children(cache, notes)):
            repository = folder.name.removeprefix("models--").replace("--", "/")
            found = revisions.read(folder, notes)
            files = _all_files(found)
            for name, first in self._models_in(repository, files):
                if revisions.any_revision(files[first]) in self._seen:
                    continue
                if revision := revisions.choose(first, found, self._served, notes):
                    self._add_revision(name, revision, first)

    def read_flat_cache(self, cache: Path) -> None:
        repositories: defaultdict[str, dict[str, Path]] = defaultdict(dict)
        for path in walking.children(cache, self.stock.notes):
            if parts := _FLAT.fullmatch(path.name):
                repositories[f"{parts[1]}/{parts[2]}"][parts[3]] = path
            elif path.suffix == ".gguf":
                repositories[path.stem][path.name] = path
        self._add_repositories(cache, repositories)

    def read_lm_studio(self) -> None:
        notes = self.stock.notes
        roots = _lm_studio_roots()
        for root in roots:
            folders = walking.at_depth(root, 2, notes)
            repositories = {
                f.relative_to(root).as_posix(): walking.gguf_files(f, notes) for f in folders
            }
            # A folder that LM Studio has emptied and left holds on to no names.
            if root == roots[0] or any(repositories.values()):
                self._add_repositories(root, repositories)

    def _add_repositories(self, root: Path, repositories: Mapping[str, Mapping[str, Path]]) -> None:
        real_root = walking.real(root)
        self.stock.roots.append(real_root)
        for repository, files in repositories.items():
            for name, first in self._models_in(repository, files):
                owner = str(real_root / files[first].relative_to(root))
                self._add(name, files, first, owner, "")

    def _models_in(self, repository: str, files: Mapping[str, Path]) -> Iterator[tuple[str, str]]:
        """The name and the first file of each copy. The name book lets one copy be served."""
        kinds = _kinds(files)
        for name, kind in kinds.items():
            if kind not in (Kind.MODEL, Kind.PROJECTOR):
                self.stock.notes.append(f"Skipped {files[name]}: it is {kind.value}.")
        for tag, parts in quants.by_quant(files, kinds).items():
            for first, *_ in quants.copies(parts[0], files):
                yield f"{repository}:{tag}", first

    def _add_revision(
        self, name: str, revision: Revision, first: str, record: Pulled | None = None
    ) -> None:
        owner = revisions.any_revision(revision.files[first])
        self._add(name, revision.files, first, owner, revision.commit, record)

    def _add(
        self,
        name: str,
        files: Mapping[str, Path],
        first: str,
        owner: str,
        commit: str,
        record: Pulled | None = None,
    ) -> None:
        if owner in self._seen:
            return
        self._seen.add(owner)
        kinds = _kinds(files)
        beside = quants.projector_of(first, files, kinds)
        try:
            model = read_file(files[first], [Kind.MODEL])
            projector = read_file(files[beside]) if beside else None
        except ValueError as reason:
            self.stock.unusable[name] = str(reason)
            return
        names = (*quants.names_for(name, first), *(record.asked_as if record else ()))
        heads = [files[file] for file, kind in kinds.items() if kind is Kind.DRAFT_HEAD]
        if model:
            found = Found(model, projector, names, owner=owner, revision=commit)
            self.stock.models.append(replace(found, is_pulled=bool(record), heads=tuple(heads)))


def _all_files(found: list[Revision]) -> dict[str, Path]:
    return {name: path for revision in found for name, path in revision.files.items()}


def _kinds(files: Mapping[str, Path]) -> dict[str, Kind]:
    firsts = (name for name in files if name == quants.first_part(name))
    headers = {name: header_if_readable(files[name]) for name in firsts if _is_whole(files[name])}
    return {name: kind_of(header) for name, header in headers.items() if header}


def _is_whole(first: Path) -> bool:
    """Whether each part is a plain file. Opening a pipe would never return."""
    return all(map(walking.is_file, shards(first)))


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
    """The folder that it downloads to, and then those that it may have used before."""
    homes = [walking.home() / ".lmstudio", walking.home() / ".cache/lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        pointer = (walking.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig")
        moved = Path(pointer.strip())
        if moved.is_absolute() and str(moved).isprintable():
            homes.insert(0, moved)
    roots = []
    for home in homes:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            roots.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        roots.append(home / "models")
    return list(dict.fromkeys(roots))
