"""Where the config comes from: a file, a folder of models, or both."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swapper.backends.diagnosis import diagnose
from swapper.backends.identity import stamps
from swapper.config import reader
from swapper.config.types import Config
from swapper.discovery.catalog import Catalog, with_entries
from swapper.memory.budget import Setting, resolve
from swapper.memory.meter import read_devices


@dataclass
class Source:
    """Its methods block."""

    file: Path | None = None
    folder: Path | None = None
    config_dir: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # from the command line
    _base: Config = field(default_factory=Config)
    _catalog: Catalog | None = None
    _noted: set[str] = field(default_factory=set)

    def read(self) -> tuple[Config, list[str]]:
        """The config and its warnings. Raises ConfigError."""
        base, warnings = Config(), []
        if self.file or self.config_dir:
            loaded = reader.load(self.file, folder=self.config_dir)
            diagnose(loaded.config, loaded.report)
            base, warnings = loaded.config, loaded.report.warnings
        self._base = replace(base, **self.overrides)
        config, notes = self.rescan()
        return config, warnings + notes

    def stamps(self) -> object:
        files = reader.config_files(self.file, self.config_dir)
        return files, stamps(files)

    def rescan(self) -> tuple[Config, list[str]]:
        """The config with the folder's present models, and notes that were not given before."""
        if self.folder is None:
            return self._base, []
        self._catalog = self._catalog or catalog_of(self.folder, self._base.budget)
        entries, notes = self._catalog.read(snapshots=bool(self._base.snapshots))
        if not entries:
            notes.append(f"There is no GGUF model in {self.folder} yet. Any added will be served.")
        news, self._noted = [note for note in notes if note not in self._noted], set(notes)
        return with_entries(self._base, entries), news


def catalog_of(folder: Path, setting: Setting) -> Catalog:
    devices = read_devices()
    return Catalog(folder, devices, resolve(setting or "auto", devices, {}) or {})
