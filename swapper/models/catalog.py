"""The models in folders, files and stores, as config entries."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from swapper.config.checks import unknown_model
from swapper.config.macros import PORT
from swapper.config.matrix import words_of
from swapper.config.problems import Report
from swapper.config.sections import Discovered
from swapper.config.types import Config, Model
from swapper.engines.llama.command import companions
from swapper.engines.llama.command.program import INSTALL_HINT, installed_server
from swapper.engines.llama.default_command import command_for, own_flags_in, saves_with_projector
from swapper.models import folders, naming, presets, renaming, walking
from swapper.models.claims import Claimant
from swapper.models.name_book import NameBook
from swapper.models.presets import SharedPreset
from swapper.models.scan import Found
from swapper.models.stores import Stock
from swapper.system import programs
from swapper.system.devices import Device, Memory


@dataclass(frozen=True)
class Entry:
    model: Model
    remark: str
    written_as: str  # the name under which the config has its settings, or else its id


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    notes: list[str]  # on the files that were skipped
    unusable: dict[str, str]  # the names that lead to no model, with the reason
    fixed_files: list[Path]  # those that are served by their paths, with no choice of a revision
    as_the_router: dict[str, Found]  # the folders' models, by llama.cpp's router's names for them


class Catalog:
    def __init__(
        self, places: Sequence[Path], devices: Sequence[Device], capacity: Memory, names: NameBook
    ) -> None:
        """`capacity` leaves out what other programs hold, so the result is the same every time."""
        self._places = [place.absolute() for place in places]
        self._devices = devices
        self._capacity = capacity
        self.names = names
        self._known: dict[tuple[object, ...], Entry] = {}

    def read(self, config: Config, stock: Stock) -> Listing:
        """The entries to go with `config`. It blocks."""
        by_file: dict[Path | str, Found] = {}
        notes = list(stock.notes)
        served = self.names.served_revisions()
        owners = self.names.owners()
        for place in self._places:
            models, said = folders.look_in(place, served, owners)
            notes += said
            for found in models:
                file = found.owner if found.is_second_link else walking.real(found.model.path)
                by_file.setdefault(file, found)
        named, unusable = self._named(list(by_file.values()), stock, notes)
        entries = []
        configured = _ids_in(config)
        for found in named:
            vision = tuple(f"{name}:vision" for name in found.names if found.projector)
            # Where a projector costs the server its snapshots, text gets an entry without one.
            is_costly = found.projector and config.snapshots and not saves_with_projector()
            if is_costly or configured.intersection(vision):
                entries += self._entries(replace(found, projector=None), config)
                entries += self._entries(replace(found, names=vision), config)
            else:
                entries += self._entries(replace(found, names=(*found.names, *vision)), config)
        in_use = {name for found in named for name in found.names}
        in_use.update(name for name, model in config.models.items() if model.cmd)
        in_use.update(alias for model in config.models.values() for alias in model.aliases)
        unusable = {name: reason for name, reason in unusable.items() if name not in in_use}
        notes += [f"Skipped {name}: {reason}." for name, reason in unusable.items()]
        fixed = [found for found in by_file.values() if not found.revision]
        files = [file.path for found in fixed for file in (found.model, found.projector) if file]
        files += [found.draft for found in fixed if found.draft]
        as_the_router = {name: found for found in by_file.values() for name in found.names}
        return Listing(entries, list(dict.fromkeys(notes)), unusable, files, as_the_router)

    def _named(
        self, in_folders: Sequence[Found], stock: Stock, notes: list[str]
    ) -> tuple[list[Found], dict[str, str]]:
        """The models with names that no other has, and why some other names lead to none."""
        # Of the files that are new, the oldest gets the shortest name.
        by_age = sorted(in_folders, key=lambda found: _age(found.model.path))
        claimants = [_claimant(found, is_in_a_store=False) for found in by_age]
        claimants += [_claimant(found, is_in_a_store=True) for found in stock.models]
        scope = [*map(folders.scope_of, self._places), *stock.roots]
        grants = self.names.grant(claimants, scope, notes)

        first_links = (found for found in in_folders if not found.is_second_link)
        folder_files = {walking.real(found.model.path): found.owner for found in first_links}
        folder_owners = {found.owner for found in in_folders}
        # A store's names for a file that a folder has too.
        more: defaultdict[str, list[str]] = defaultdict(list)
        stored = []
        for found in stock.models:
            if found.owner in grants.names and found.owner not in folder_owners:
                names = grants.names[found.owner]
                if owner := folder_files.get(walking.real(found.model.path)):
                    more[owner] += names
                else:
                    stored.append(replace(found, names=names))
        named = [replace(f, names=(*grants.names[f.owner], *more[f.owner])) for f in in_folders]
        withheld = {name: _why_withheld(name, other) for name, other in grants.withheld.items()}
        return named + stored, withheld | stock.unusable

    def _entries(self, found: Found, config: Config) -> list[Entry]:
        """One for each of its names that the config has settings for. The first has the others."""
        written, *variants = renaming.with_settings(found.names, config) or found.names[:1]
        name = renaming.id_for(written, found.names[0], config)
        if isinstance(config.discovered, SharedPreset):  # the router lists a section by its name
            name = written
        aliases = tuple(n for n in found.names if n not in (name, *variants))
        entries = [self._entry(found, written, (name, *aliases), config)]
        return entries + [self._entry(found, variant, (variant,), config) for variant in variants]

    def _entry(self, found: Found, written: str, names: tuple[str, ...], config: Config) -> Entry:
        """`names` begins with its id. A `:vision` entry with no settings has its model's."""
        name = names[0]
        aliases = names[1:]
        for_text = (n.removesuffix(":vision") for n in (written, *names))
        sections = renaming.with_settings([written, *for_text], config)
        section = config.models[sections[0]] if sections else None
        own = section or Model()
        shared: Discovered = config.discovered
        if section and isinstance(shared, SharedPreset):
            shared = Discovered()
        args = (*shared.args, *own.args)
        projector = None if companions.refuses_projector(args) else found.projector
        draft = companions.draft_words(args, found.draft, found.heads)
        stored = replace(found.settings, args=(*draft, *found.settings.args))
        settings = stored, shared, Discovered(context=own.context, args=own.args)
        model = found.model
        defaults = found.prompt_defaults
        size = sum(model.header.tensors.values())
        key = written, names, model.path, projector and projector.path, size, settings, defaults
        if key not in self._known:
            cmd, remark = command_for(model, projector, settings, self._devices, self._capacity)
            made = Model(
                id=name, cmd=cmd, aliases=aliases, prompt_defaults=defaults, found_at=model.path
            )
            self._known[key] = Entry(made, remark, written)
        return self._known[key]


def _claimant(found: Found, *, is_in_a_store: bool) -> Claimant:
    aliases = (*found.names, *map(str.lower, found.names))
    ids = found.names[:1] if is_in_a_store else naming.ids_for(found.model.path)
    stamp = _lasting_stamp(found.model.path)
    return Claimant(
        owner=found.owner,
        ids=ids,
        aliases=aliases,
        is_in_a_store=is_in_a_store,
        revision=found.revision,
        stamp=stamp,
        keeps_its_tag=is_in_a_store and not found.is_pulled,
        reserved=() if is_in_a_store else found.names,
    )


def _lasting_stamp(path: Path) -> tuple[int, ...]:
    """What a file keeps when it is moved on its disk."""
    try:
        facts = path.stat()
    except OSError:
        return ()
    return facts.st_size, facts.st_mtime_ns, facts.st_ino


def _why_withheld(name: str, other: str) -> str:
    cause = "it is the name of a file that is gone or can't be used"
    return f'{cause}. Ask for "{other}", or free the name with `swapper models remove {name}`'


def _ids_in(config: Config) -> set[str]:
    """Every name that stands where an alias could not."""
    nested = config.routing.router.settings
    ids = set(config.models)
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
    ids = [entry.model.id for entry in listing.entries]
    draft = presets.with_found(draft, listing.as_the_router, ids)
    as_written = draft.models
    moved = {e.written_as: e.model.id for e in listing.entries if e.written_as != e.model.id}
    draft = renaming.under_ids(draft, moved, report)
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
    for at, args in (given | {f"models.{n}": m.args for n, m in as_written.items()}).items():
        if any(word.startswith("-") and " " in word for word in args):
            report.error(f"{at}.args", "in a list, a flag and its value are two items. Split them")
        for flag in own_flags_in(args):
            report.error(f"{at}.args", f"swapper sets {flag} itself. Remove it, or write a `cmd`")
    return config


def missing_server() -> str:
    """Why no found model could start, if so."""
    is_there = programs.find(installed_server()[0], os.environ)
    return "" if is_there else f"llama-server is not on PATH. {INSTALL_HINT}."
