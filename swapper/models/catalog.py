"""The models in folders, files and stores, as config entries."""

import shutil
from collections import Counter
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
from swapper.engines.llama.gguf import shards
from swapper.engines.llama.program import INSTALL_HINT, installed_server
from swapper.models import naming
from swapper.models.scan import Found, scan, why_no_model
from swapper.models.stores import Stock
from swapper.system.devices import Device, Memory


@dataclass(frozen=True)
class Entry:
    model: Model
    remark: str


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    notes: list[str]  # on the files that were skipped
    unusable: dict[str, str]  # the models in a store that were, with the reason


class Catalog:
    def __init__(self, places: Sequence[Path], devices: Sequence[Device], capacity: Memory) -> None:
        """`capacity` leaves out what other programs hold, so the result is the same every time."""
        self._places = [place.absolute() for place in places]
        self._devices, self._capacity = devices, capacity
        self._names: dict[Path, str] = {}
        self._known: dict[tuple[object, ...], Entry] = {}

    def read(self, config: Config, stock: Stock) -> Listing:
        """The entries to go with `config`. It blocks."""
        by_file: dict[Path, Found] = {}
        notes = [f"Skipped {name}: {reason}." for name, reason in stock.unusable.items()]
        for place in self._places:
            models, said = _look_in(place)
            notes += said
            for found in models:
                by_file.setdefault(found.model.path.resolve(), found)
        entries, configured = [], _ids_in(config)
        for found in self._named(by_file, stock.models):
            vision = tuple(f"{name}:vision" for name in found.names if found.projector)
            # Where a projector costs the server its snapshots, text gets an entry without one.
            is_costly = found.projector and config.snapshots and not saves_with_projector()
            if is_costly or configured.intersection(vision):
                entries.append(self._entry(replace(found, projector=None), config))
                entries.append(self._entry(replace(found, names=vision), config))
            else:
                entries.append(self._entry(replace(found, names=(*found.names, *vision)), config))
        return Listing(entries, notes, stock.unusable)

    def _named(self, by_file: dict[Path, Found], stored: Sequence[Found]) -> list[Found]:
        """With names that no other has."""
        # The oldest file gets the shortest name, so that a new one takes no name away.
        paths = sorted((found.model.path for found in by_file.values()), key=_age)
        self._names = naming.name_models(paths, self._names)
        aliases = naming.short_aliases(list(self._names.values()))
        taken, named = {name for id in aliases for name in (id, *aliases[id])}, []

        def untaken(names: Sequence[str]) -> tuple[str, ...]:
            wanted = dict.fromkeys([*names, *map(str.lower, names)])
            taken.update(free := tuple(name for name in wanted if name not in taken))
            return free

        in_a_folder = {
            f.model.path.resolve(): f for f in stored if f.model.path.resolve() in by_file
        }
        for path, found in by_file.items():
            name, more = self._names[found.model.path], in_a_folder.get(path, found).names
            named.append(replace(found, names=(name, *aliases[name], *untaken(more))))
        for found in stored:
            if found.model.path.resolve() not in by_file and found.names[0] not in taken:
                named.append(replace(found, names=untaken(found.names)))
        return named

    def _entry(self, found: Found, config: Config) -> Entry:
        """The name under which the config has settings for it becomes its id."""
        with_settings = (n for n in found.names if n in config.models and not config.models[n].cmd)
        name = next(with_settings, found.names[0])
        own = config.models.get(name) or config.models.get(name.removesuffix(":vision"), Model())
        settings = found.settings, config.discovered, Discovered(context=own.context, args=own.args)
        model, projector, defaults = found.model, found.projector, found.prompt_defaults
        size, aliases = (
            sum(model.header.tensors.values()),
            tuple(n for n in found.names if n != name),
        )
        key = name, aliases, model.path, projector and projector.path, size, settings, defaults
        if key not in self._known:
            cmd, remark = command_for(model, projector, settings, self._devices, self._capacity)
            made = Model(
                id=name, cmd=cmd, aliases=aliases, prompt_defaults=defaults, found_at=model.path
            )
            self._known[key] = Entry(made, remark)
        return self._known[key]


def _look_in(place: Path) -> tuple[list[Found], list[str]]:
    if not place.exists():
        return [], [f"Skipped {place}: it does not exist."]
    if not place.is_dir() and (reason := why_no_model(place)):
        return [], [f"Skipped {place}: {reason}."]
    seen, found = scan(place if place.is_dir() else shards(place)[0]), []
    counts = Counter(model.path.parent for model in seen.models)
    for model in seen.models:
        folder, projector = (
            model.path.parent,
            naming.projector_for(model, seen.models, seen.projectors),
        )
        is_alone = folder.parent == place and counts[folder] == 1  # llama.cpp's router names it so
        found.append(Found(model, projector, (folder.name,) * is_alone))
    if not place.is_dir():
        return found[:1], []
    paired = {one.projector.path for one in found if one.projector}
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


def with_entries(draft: Config, listing: Listing, report: Report) -> Config:
    """The config's own models and aliases win. One with no `cmd` holds settings for a found one."""
    models = dict(draft.models)
    taken = {*models, *(alias for model in models.values() for alias in model.aliases)}
    for found in (entry.model for entry in listing.entries):
        own = models.get(found.id, Model())
        if not own.cmd and (found.id in models or found.id not in taken):
            aliases = (*own.aliases, *(alias for alias in found.aliases if alias not in taken))
            own = replace(own, prompt_defaults=found.prompt_defaults, found_at=found.found_at)
            models[found.id] = replace(own, cmd=found.cmd, aliases=aliases)
    gone = [
        n for n, m in models.items() if not m.cmd and PORT in m.proxy and draft.may_be_a_file(n)
    ]
    present = {name: model for name, model in models.items() if name not in gone}
    budget = "auto" if draft.budget is None and draft.discovers_models else draft.budget
    config = replace(draft, models=present, budget=budget, unusable=listing.unusable)
    for name in gone:
        report.warn(f"models.{name}", f"these settings are not used: {unknown_model(name, config)}")
    given = {"discovered": draft.discovered.args}
    for at, args in (given | {f"models.{n}": m.args for n, m in draft.models.items()}).items():
        if any(word.startswith("-") and " " in word for word in args):
            report.error(f"{at}.args", "in a list, a flag and its value are two items. Split them")
        for flag in own_flags_in(args):
            report.error(f"{at}.args", f"swapper sets {flag} itself. Remove it, or write a `cmd`")
    return config


def missing_server() -> str:
    """Why no found model could start, if so."""
    is_there = shutil.which(installed_server()[0])
    return "" if is_there else f"llama-server is not on PATH. {INSTALL_HINT}."
