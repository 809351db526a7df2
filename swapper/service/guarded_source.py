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
    """Its first reading is held to the keys with which this config was last served."""

    _known: KnownKeys | None = None
    _earlier_secrets: set[str] = field(default_factory=set)

    def read(self) -> tuple[Config, list[str]]:
        before = self._draft
        config, warnings = super().read()
        try:
            self._accept_keys(config, before.config)
        except ConfigError:
            self._draft = before
            raise
        return config, warnings

    def remember_keys(self) -> list[str]:
        """Note the keys for the next start, once they are in force. Returns any warning."""
        path = known_keys.path_for(self.file, self.config_dir)
        try:
            known_keys.write(path, self._known or KnownKeys())
        except OSError as error:
            cause = f"{path.parent} can't be written ({error.strerror})"
            risk = "the next start won't know which keys this config had"
            return [f"{cause}, so {risk}. Set XDG_STATE_HOME to a writable folder."]
        return []

    def _accept_keys(self, config: Config, before: Config) -> None:
        known = self._known or known_keys.read(known_keys.path_for(self.file, self.config_dir))
        report = self._draft.report.copy()
        for position in stumps(config, before.api_keys, self._earlier_secrets):
            cause = "this key is only the start of an earlier entry, as a failed save leaves it"
            report.error(f"apiKeys.{position}", f"{cause}. Save it again, or choose another key")
        report.raise_errors()
        if known.has_keys or config.api_keys:
            texts = self._draft.texts.items()
            outlines = {printable(str(p.absolute())): outline_of(text) for p, text in texts}
            check_change(known, config, outlines)
            known = known.after(config, outlines)
        self._known = known
        self._earlier_secrets.update(config.api_keys)
