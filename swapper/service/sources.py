"""Where the config comes from: a file, a folder of models, or both."""

import os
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
    folder: Path | None = None
    config_dir: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # from the command line
    _draft: Loaded = field(default_factory=lambda: Loaded(Config(), Report()))
    _catalog: Catalog | None = None
    _noted: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return str((self.file or self.config_dir or self.folder or Path()).absolute())

    def read(self) -> tuple[Config, list[str]]:
        """The config and its warnings. Raises ConfigError."""
        draft = self._draft
        if self.file or self.config_dir:
            draft = reader.read_draft(self.file, os.environ, self.config_dir)
        draft = replace(draft, config=replace(draft.config, **self.overrides))
        check_whole(self._draft.config, draft.config, self._draft.texts, draft.texts)
        loaded, notes = self._finish(draft)
        diagnose(loaded.config, loaded.report)
        self._draft = draft
        return loaded.config, loaded.report.warnings + notes

    def stamps(self) -> object:
        files = reader.config_files(self.file, self.config_dir)
        return files, stamps(files)

    def rescan(self) -> tuple[Config | None, list[str]]:
        """With the folder's present models, unless the config needs one that has gone."""
        try:
            loaded, notes = self._finish(self._draft)
        except ConfigError as error:
            return None, self._news(list(error.errors))
        return loaded.config, notes

    def _finish(self, draft: Loaded) -> tuple[Loaded, list[str]]:
        if self.folder is None:
            return reader.finish(draft, os.environ), []
        self._catalog = self._catalog or catalog_of(self.folder, draft.config.budget)
        entries, notes = self._catalog.read(draft.config)
        if not entries:
            notes.append(f"There is no GGUF model in {self.folder} yet. Any added will be served.")
        whole = replace(draft, config=with_entries(draft.config, entries))
        return reader.finish(whole, os.environ), self._news(notes)

    def _news(self, notes: list[str]) -> list[str]:
        news, self._noted = [note for note in notes if note not in self._noted], set(notes)
        return news


def catalog_of(folder: Path, setting: Setting) -> Catalog:
    devices = read_devices()
    return Catalog(folder, devices, resolve(setting or "auto", devices, {}) or {})
