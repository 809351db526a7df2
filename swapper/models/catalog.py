"""The models of a folder, as config entries."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from swapper.config.types import Config, Model
from swapper.engines.llama.default_command import command_for, saves_with_projector
from swapper.engines.llama.gguf import GgufFile
from swapper.engines.llama.program import INSTALL_HINT, installed_server
from swapper.models import naming
from swapper.models.scan import scan
from swapper.system.devices import Device, Memory


@dataclass(frozen=True)
class Entry:
    model: Model
    remark: str


class Catalog:
    def __init__(self, folder: Path, devices: Sequence[Device], capacity: Memory) -> None:
        """`capacity` leaves out what other programs hold, so the result is the same every time."""
        self.folder, self._devices, self._capacity = folder.absolute(), devices, capacity
        self._names: dict[Path, str] = {}
        self._known: dict[tuple[object, ...], Entry] = {}

    def read(self, config: Config | None = None) -> tuple[list[Entry], list[str]]:
        """The entries to go with `config`, and notes on the files that were skipped. It blocks."""
        snapshots = config is None or bool(config.snapshots)
        configured = _names_in(config) if config else ""
        found = scan(self.folder)
        # The oldest file gets the shortest name, so that a new one takes no name away.
        paths = sorted((model.path for model in found.models), key=_age)
        self._names = naming.name_models(paths, self._names)
        aliases = naming.short_aliases(list(self._names.values()))
        entries, unpaired = [], {projector.path for projector in found.projectors}
        for model in found.models:
            name = self._names[model.path]
            projector = naming.projector_for(model, found.models, found.projectors)
            unpaired.discard(projector.path if projector else model.path)
            vision = tuple(f"{known}:vision" for known in (name, *aliases[name]) if projector)
            # Where a projector costs the server its snapshots, text gets an entry without one.
            is_costly = projector and snapshots and not saves_with_projector()
            if is_costly or (vision and vision[0] in configured):
                entries.append(self._entry(name, aliases[name], model, None))
                entries.append(self._entry(vision[0], vision[1:], model, projector))
            else:
                entries.append(self._entry(name, (*aliases[name], *vision), model, projector))
        notes = [
            f"Skipped {path.relative_to(self.folder)}: it is not clear which model this projector "
            "belongs to. Put the two in a folder of their own."
            for path in sorted(unpaired)
        ]
        return entries, found.notes + notes

    def _entry(
        self, name: str, aliases: tuple[str, ...], found: GgufFile, projector: GgufFile | None
    ) -> Entry:
        size = sum(found.header.tensors.values())
        key = name, aliases, found.path, projector and projector.path, size
        if key not in self._known:
            cmd, remark = command_for(found, projector, self._devices, self._capacity)
            self._known[key] = Entry(Model(id=name, cmd=cmd, aliases=aliases), remark)
        return self._known[key]


def _names_in(config: Config) -> str:
    """A text with every id that it has settings for, which an alias could not take."""
    return repr((list(config.models), config.groups, config.matrix, config.routing))


def _age(path: Path) -> int:
    try:
        return path.lstat().st_ctime_ns
    except OSError:
        return 0


def with_entries(draft: Config, entries: Sequence[Entry]) -> Config:
    """The config's own models and aliases win. One with no `cmd` holds settings for a found one."""
    models = dict(draft.models)
    taken = {*models, *(alias for model in models.values() for alias in model.aliases)}
    for found in (entry.model for entry in entries):
        own = models.get(found.id, Model())
        if not own.cmd and (found.id in models or found.id not in taken):
            aliases = (*own.aliases, *(alias for alias in found.aliases if alias not in taken))
            models[found.id] = replace(own, cmd=found.cmd, aliases=aliases)
    return replace(draft, models=models, budget="auto" if draft.budget is None else draft.budget)


def missing_server() -> str:
    """Why no found model could start, if so."""
    is_there = shutil.which(installed_server()[0])
    return "" if is_there else f"llama-server is not on PATH. {INSTALL_HINT}."
