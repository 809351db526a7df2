"""The models in some folders and files, as config entries."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from swapper.config.checks import unknown_model
from swapper.config.macros import PORT
from swapper.config.matrix import words_of
from swapper.config.problems import Report
from swapper.config.sections import Discovered
from swapper.config.types import Config, Model
from swapper.engines.llama.default_command import command_for, own_flags_in, saves_with_projector
from swapper.engines.llama.gguf import GgufFile, shards
from swapper.engines.llama.program import INSTALL_HINT, installed_server
from swapper.models import naming
from swapper.models.scan import scan, why_no_model
from swapper.system.devices import Device, Memory

Found = tuple[GgufFile, GgufFile | None]  # a model and its projector


@dataclass(frozen=True)
class Entry:
    model: Model
    remark: str


class Catalog:
    def __init__(self, places: Sequence[Path], devices: Sequence[Device], capacity: Memory) -> None:
        """`capacity` leaves out what other programs hold, so the result is the same every time."""
        self._places = [place.absolute() for place in places]
        self._devices, self._capacity = devices, capacity
        self._names: dict[Path, str] = {}
        self._known: dict[tuple[object, ...], Entry] = {}

    def read(self, config: Config) -> tuple[list[Entry], list[str]]:
        """The entries to go with `config`, and notes on the files that were skipped. It blocks."""
        by_file: dict[Path, Found] = {}
        notes: list[str] = []
        for place in self._places:
            models, said = _look_in(place)
            notes += said
            for found in models:
                by_file.setdefault(found[0].path.resolve(), found)
        # The oldest file gets the shortest name, so that a new one takes no name away.
        paths = sorted((model.path for model, _ in by_file.values()), key=_age)
        self._names = naming.name_models(paths, self._names)
        aliases = naming.short_aliases(list(self._names.values()))
        entries, configured = [], _ids_in(config)
        for model, projector in by_file.values():
            name = self._names[model.path]
            vision = tuple(f"{known}:vision" for known in (name, *aliases[name]) if projector)
            # Where a projector costs the server its snapshots, text gets an entry without one.
            is_costly = projector and config.snapshots and not saves_with_projector()
            if is_costly or (vision and vision[0] in configured):
                entries.append(self._entry((name, *aliases[name]), (model, None), config))
                entries.append(self._entry(vision, (model, projector), config))
            else:
                names = (name, *aliases[name], *vision)
                entries.append(self._entry(names, (model, projector), config))
        return entries, notes

    def _entry(self, names: tuple[str, ...], found: Found, config: Config) -> Entry:
        (model, projector), name = found, names[0]
        own = config.models.get(name) or config.models.get(name.removesuffix(":vision"), Model())
        settings = config.discovered, Discovered(context=own.context, args=own.args)
        size = sum(model.header.tensors.values())
        key = names, model.path, projector and projector.path, size, settings
        if key not in self._known:
            cmd, remark = command_for(model, projector, settings, self._devices, self._capacity)
            self._known[key] = Entry(Model(id=name, cmd=cmd, aliases=names[1:]), remark)
        return self._known[key]


def _look_in(place: Path) -> tuple[list[Found], list[str]]:
    if not place.exists():
        return [], [f"Skipped {place}: it does not exist."]
    if not place.is_dir() and (reason := why_no_model(place)):
        return [], [f"Skipped {place}: {reason}."]
    seen = scan(place if place.is_dir() else shards(place)[0])
    found = [(m, naming.projector_for(m, seen.models, seen.projectors)) for m in seen.models]
    if not place.is_dir():
        return found[:1], []
    paired = {projector.path for _, projector in found if projector}
    return found, seen.notes + [
        f"Skipped {projector.path.relative_to(place)}: it is not clear which model this projector "
        "belongs to. Put the two in a folder of their own."
        for projector in seen.projectors
        if projector.path not in paired
    ]


def _ids_in(config: Config) -> set[str]:
    """Every name that stands where an alias could not."""
    nested, ids = config.routing.router.settings, set(config.models)
    for group in (*config.groups.values(), *nested.groups.values()):
        ids.update(group.members)
    for found in filter(None, (config.matrix, nested.matrix)):
        ids.update(found.vars.values(), found.evict_costs, *map(words_of, found.sets.values()))
    return ids


def _age(path: Path) -> int:
    try:
        return path.lstat().st_ctime_ns
    except OSError:
        return 0


def with_entries(draft: Config, entries: Sequence[Entry], report: Report) -> Config:
    """The config's own models and aliases win. One with no `cmd` holds settings for a found one."""
    models = dict(draft.models)
    taken = {*models, *(alias for model in models.values() for alias in model.aliases)}
    for found in (entry.model for entry in entries):
        own = models.get(found.id, Model())
        if not own.cmd and (found.id in models or found.id not in taken):
            aliases = (*own.aliases, *(alias for alias in found.aliases if alias not in taken))
            models[found.id] = replace(own, cmd=found.cmd, aliases=aliases)
    present = {name: m for name, m in models.items() if m.cmd or PORT not in m.proxy}
    budget = "auto" if draft.budget is None else draft.budget
    config = replace(draft, models=present, budget=budget, discovers_models=True)
    for name in (name for name in models if name not in present):
        meant = next((e.model.id for e in entries if name in e.model.aliases), None)
        cause = f'settings go under its id, "{meant}"' if meant else unknown_model(name, config)
        report.warn(f"models.{name}", f"these settings are not used: {cause}")
    given = {"discovered": draft.discovered.args}
    for at, args in (given | {f"models.{n}": m.args for n, m in draft.models.items()}).items():
        for flag in own_flags_in(args):
            report.error(f"{at}.args", f"swapper sets {flag} itself. Remove it, or write a `cmd`")
    return config


def missing_server() -> str:
    """Why no found model could start, if so."""
    is_there = shutil.which(installed_server()[0])
    return "" if is_there else f"llama-server is not on PATH. {INSTALL_HINT}."
