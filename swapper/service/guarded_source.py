"""A source of the config that refuses one whose keys may be the work of a failed save."""

from dataclasses import dataclass, field

from swapper.config.key_changes import KnownKeys, check_change, stumps
from swapper.config.outline import outline_of
from swapper.config.problems import ConfigError
from swapper.config.types import Config
from swapper.errors import printable
from swapper.service import known_keys
from swapper.service.sources import Source


@dataclass
class GuardedSource(Source):
    """Its first reading is held to the keys with which this config was last served.

    A config that has had none is held to those of the last one on its port, if that one is gone.
    """

    port: int = 0  # on which it will be served, if that is known
    _known: KnownKeys | None = None
    _earlier_secrets: set[str] = field(default_factory=set)

    def read(self) -> tuple[Config, list[str]]:
        before = self._draft
        config, warnings = super().read()
        try:
            self._accept_keys(config)
        except ConfigError:
            self._draft = before
            raise
        return config, warnings

    def remember_keys(self) -> list[str]:
        """Note the keys for the next start, once they are in force. Returns any warning."""
        path = known_keys.path_for(self.file, self.config_dir)
        known = self._known or KnownKeys()
        try:
            known_keys.write(path, known)
            known_keys.give_port(self.port, path if known.has_keys else None)
        except OSError as error:
            cause = f"{path.parent} can't be written ({error.strerror})"
            risk = "the next start won't know which keys this config had"
            return [f"{cause}, so {risk}. Set XDG_STATE_HOME to a writable folder."]
        return []

    def _accept_keys(self, config: Config) -> None:
        known = self._known or known_keys.read(known_keys.path_for(self.file, self.config_dir))
        texts = {
            printable(str(path.absolute())): text
            for path, text in self._draft.texts.items()
            if path.suffix.lower() != ".ini"  # llama.cpp's presets are no YAML, and hold no apiKeys
        }
        is_heir = self._known is None and not known.has_keys
        if is_heir:
            known = known_keys.left_on_port(self.port).moved_to(texts)
        report = self._draft.report.copy()
        for setting, reason in stumps(known, config, self._earlier_secrets).items():
            report.error(setting, reason)
        report.raise_errors()
        if known.has_keys or config.api_keys:
            outlines = {name: outline_of(text) for name, text in texts.items()}
            check_change(known, config, outlines, is_heir=is_heir)
            known = known.after(config, outlines)
        self._known = known
        self._earlier_secrets.update(config.api_keys)
