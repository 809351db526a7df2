"""Where the config comes from: a file, and the models that are found beside its own."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swapper.config import reader
from swapper.config.macros import PORT
from swapper.config.partial_saves import check_whole
from swapper.config.problems import ConfigError, Kind, Report
from swapper.config.reader import Loaded
from swapper.config.sections import Discovery
from swapper.config.types import Config
from swapper.memory.budget import Setting, resolve
from swapper.memory.meter import read_devices
from swapper.models import mentions, presets, pulled, stores, walking
from swapper.models.catalog import Catalog, with_entries
from swapper.models.name_book import NameBook
from swapper.service.diagnosis import diagnose
from swapper.system.storage import stamps


@dataclass
class Source:
    """Its methods block."""

    file: Path | None = None
    places: Sequence[Path] = ()  # of models
    config_dir: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # from the command line
    is_served: bool = False  # only then does it note anything in the state folder
    _draft: Loaded = field(default_factory=lambda: Loaded(Config(), Report()))
    _catalog: Catalog | None = None
    _kinds: dict[str, Kind] = field(default_factory=dict)
    _noted: set[str] = field(default_factory=set)
    _had_no_models: bool | None = None  # at the start; a later edit must not expose the stores
    _pulled_at: object = None
    _named_files: dict[str, mentions.Note] = field(default_factory=dict)  # as stored, by source

    @property
    def name(self) -> str:
        given = self.file or self.config_dir or min(self.places, default=None)
        return str((given or walking.home()).absolute())

    @property
    def uses_stores(self) -> bool:
        wanted = self._draft.config.discovered.stores
        return bool(self._had_no_models) if wanted is None else wanted

    def read(self) -> tuple[Config, list[str]]:
        """The config and its warnings. Raises ConfigError."""
        before = draft = self._draft
        if self.file and self.file.suffix.lower() == ".ini":
            draft = presets.read(self.file)
        elif self.file or self.config_dir:
            draft = reader.read_draft(self.file, os.environ, self.config_dir)
        draft = replace(draft, config=replace(draft.config, **self.overrides))
        check_whole(before.config, draft.config, before.texts, draft.texts)
        if self._had_no_models is None:
            self._had_no_models = not self.places and _holds_only_settings(draft.config)
        try:
            self._draft = draft
            loaded, notes = self._finish()
        except ConfigError:
            self._draft = before
            raise
        notes = self._news(notes, loaded.report.warnings)[0]
        diagnose(loaded.config, loaded.report)
        self._kinds = loaded.report.kinds | dict.fromkeys(notes, "note")
        return loaded.config, loaded.report.warnings + notes

    def kind_of(self, warning: str) -> Kind:
        """For a warning that the last `read` has given."""
        return self._kinds.get(warning, "problem")

    def stamps(self) -> object:
        files = reader.config_files(self.file, self.config_dir)
        return files, stamps(files)

    def rescan(self) -> tuple[Config | None, list[str], list[str]]:
        """With the models that are there now, and the notes and warnings that are new."""
        if not (self.places or self.uses_stores) and stamps([pulled.folder()]) == self._pulled_at:
            return None, [], []
        try:
            loaded, notes = self._finish()
        except ConfigError as error:
            return None, *self._news([], error.errors)
        return loaded.config, *self._news(notes, loaded.report.warnings)

    def _finish(self) -> tuple[Loaded, list[str]]:
        self._pulled_at = stamps([pulled.folder()])
        discovers = bool(self.places or self.uses_stores)
        has_pulled = not walking.is_gone(pulled.folder())
        report = self._draft.report.copy()
        if not (discovers or has_pulled):
            loaded = reader.finish(self._draft, os.environ)
            self._note_named_files([])
            return loaded, []
        draft = replace(self._draft.config, discovers_models=discovers, has_pulled=has_pulled)
        if self._catalog is None:
            self._catalog = catalog_of(self.places, draft.budget, is_served=self.is_served)
        served = self._catalog.names.served_revisions()
        listing = self._catalog.read(draft, stores.read(everything=self.uses_stores, served=served))
        config = with_entries(draft, listing, report)
        if discovers and not listing.entries:
            where = f"in {', '.join(map(str, self.places))}" if self.places else "on this machine"
            fix = "Any that you add, or fetch with `swapper pull`, will be served"
            listing.notes.append(f"There is no GGUF model {where} yet. {fix}.")
        loaded = reader.finish(Loaded(config, report), os.environ)
        self._note_named_files(listing.fixed_files)
        return loaded, listing.notes

    def _note_named_files(self, in_folders: Sequence[Path]) -> None:
        """So that no pull or removal deletes them, even while this swapper is stopped."""
        if not self.is_served:
            return
        in_the_cache = filter(mentions.at_path, in_folders)
        notes = [mentions.Note(str(path), None, None, []) for path in in_the_cache]
        if self.file or self.config_dir:
            note = mentions.Note(
                source=self.name,
                file=str(self.file.absolute()) if self.file else None,
                config_dir=str(self.config_dir.absolute()) if self.config_dir else None,
                mentions=mentions.in_config(self._draft.config, self.name),
            )
            notes.append(note)
        for note in notes:
            if note != self._named_files.get(note.source):
                # A pull keeps its records in the state folder too, so none works without that.
                with contextlib.suppress(OSError, UnicodeError):
                    note.store()
                    self._named_files[note.source] = note

    def _news(self, notes: Sequence[str], warnings: Sequence[str]) -> tuple[list[str], list[str]]:
        said = self._noted
        self._noted = {*notes, *warnings}
        return [n for n in notes if n not in said], [w for w in warnings if w not in said]


def _holds_only_settings(config: Config) -> bool:
    """An entry that has only lost its `cmd` stays an error."""
    models = config.models.values()
    if config.peers or config.cluster or any(m.cmd or PORT not in m.proxy for m in models):
        return False
    are_settings = (m.context or m.args or ":" in name for name, m in config.models.items())
    return not models or config.discovered != Discovery() or any(are_settings)


def catalog_of(places: Sequence[Path], setting: Setting, *, is_served: bool = False) -> Catalog:
    devices = read_devices()
    capacity = resolve(setting or "auto", devices, {}) or {}
    return Catalog(places, devices, capacity, NameBook(may_write=is_served))
