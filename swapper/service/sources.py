"""Where the config comes from: a file, folders and files of models, or both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swapper.config import reader
from swapper.config.partial_saves import check_whole
from swapper.config.problems import ConfigError, Report
from swapper.config.reader import Loaded
from swapper.config.types import Config
from swapper.memory.budget import Setting, resolve
from swapper.memory.meter import read_devices
from swapper.models.catalog import Catalog, with_entries
from swapper.service.diagnosis import diagnose
from swapper.system.storage import stamps


@dataclass
class Source:
    """Its methods block."""

    file: Path | None = None
    places: Sequence[Path] = ()  # of models
    config_dir: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # from the command line
    _draft: Loaded = field(default_factory=lambda: Loaded(Config(), Report()))
    _catalog: Catalog | None = None
    _noted: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return str((self.file or self.config_dir or min(self.places, default=Path())).absolute())

    def read(self) -> tuple[Config, list[str]]:
        """The config and its warnings. Raises ConfigError."""
        draft = self._draft
        if self.file or self.config_dir:
            draft = reader.read_draft(self.file, os.environ, self.config_dir)
        draft = replace(draft, config=replace(draft.config, **self.overrides))
        check_whole(self._draft.config, draft.config, self._draft.texts, draft.texts)
        loaded, notes = self._finish(draft)
        notes = self._news(notes, loaded.report.warnings)[0]
        diagnose(loaded.config, loaded.report)
        self._draft = draft
        return loaded.config, loaded.report.warnings + notes

    def stamps(self) -> object:
        files = reader.config_files(self.file, self.config_dir)
        return files, stamps(files)

    def rescan(self) -> tuple[Config | None, list[str], list[str]]:
        """With the models that are there now, and the notes and warnings that are new."""
        try:
            loaded, notes = self._finish(self._draft)
        except ConfigError as error:
            return None, *self._news([], error.errors)
        return loaded.config, *self._news(notes, loaded.report.warnings)

    def _finish(self, draft: Loaded) -> tuple[Loaded, list[str]]:
        if not self.places:
            return reader.finish(draft, os.environ), []
        self._catalog = self._catalog or catalog_of(self.places, draft.config.budget)
        entries, notes = self._catalog.read(draft.config)
        if not entries:
            where = ", ".join(map(str, self.places))
            notes.append(f"There is no GGUF model in {where} yet. Any added will be served.")
        report = draft.report.copy()
        whole = Loaded(with_entries(draft.config, entries, report), report)
        return reader.finish(whole, os.environ), notes

    def _news(self, notes: Sequence[str], warnings: Sequence[str]) -> tuple[list[str], list[str]]:
        said, self._noted = self._noted, {*notes, *warnings}
        return [n for n in notes if n not in said], [w for w in warnings if w not in said]


def catalog_of(places: Sequence[Path], setting: Setting) -> Catalog:
    devices = read_devices()
    return Catalog(places, devices, resolve(setting or "auto", devices, {}) or {})
