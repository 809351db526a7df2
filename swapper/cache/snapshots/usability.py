"""Which snapshots no model of the config can take any more, and why. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from swapper.cache.records import Snapshot
from swapper.engines.origin import Origin, Parts, changed

MOST_NAMED = 3


@dataclass(frozen=True)
class Taker:
    """A model of the config, as far as its caches go."""

    folder: Path
    command: Parts | None = None  # None until a start has told
    origin: Origin | None = None  # of its latest process, if that had this command
    identity: str | None = None

    def may_take(self, snapshot: Snapshot, name: str) -> bool:
        theirs = snapshot.origin
        is_in_folder = snapshot.path.parent == self.folder
        if is_in_folder and snapshot.identity == self.identity:
            return True
        if theirs is None:
            return is_in_folder and self.origin is None
        if self.origin:
            return self.origin.matches(theirs)
        is_its_own = is_in_folder or theirs.model == name
        return is_its_own if self.command is None else theirs.command == self.command


@dataclass(frozen=True)
class Usability:
    takers: Mapping[str, Taker] | None = None  # by model id; None until they have been looked at
    owners: Collection[str] | None = None  # of the API keys; None if other nodes may have more
    _known: dict[object, str] = field(default_factory=dict, init=False)

    def why_not(self, snapshot: Snapshot) -> str:
        if self.owners is not None and (owner := snapshot.record.scope.owner) not in self.owners:
            return "its API key has been removed" if owner else "it was made without an API key"
        key = snapshot.identity, snapshot.path.parent, snapshot.origin and snapshot.origin.model
        if key not in self._known:
            self._known[key] = self._why_no_taker(snapshot)
        return self._known[key]

    def model_of(self, snapshot: Snapshot) -> str | None:
        """The model that a snapshot was made for, if that is in the config."""
        takers = self.takers or {}
        named = snapshot.origin.model if snapshot.origin else None
        by_folder = (name for name, taker in takers.items() if taker.folder == snapshot.path.parent)
        return named if named in takers else next(by_folder, None)

    def folder_for(self, snapshot: Snapshot) -> Path:
        """The folder that a snapshot's model has now."""
        name = self.model_of(snapshot)
        return self.takers[name].folder if self.takers and name else snapshot.path.parent

    def _why_no_taker(self, snapshot: Snapshot) -> str:
        takers = self.takers
        theirs = snapshot.origin
        if takers is None or any(t.may_take(snapshot, name) for name, t in takers.items()):
            return ""
        if (name := self.model_of(snapshot)) is None:
            return f"its {'model' if theirs else 'command'} is no longer in the config"
        if theirs is None:
            return "llama.cpp, a file or a setting of its model has changed"
        taker = takers[name]
        names = changed(theirs.command, taker.command or {})
        names = names or changed(theirs.server, taker.origin.server if taker.origin else {})
        listed = [*names[:MOST_NAMED], "more"] if len(names) > MOST_NAMED else names
        if len(listed) == 1:
            return f"{listed[0]} has changed"
        return f"{', '.join(listed[:-1])} and {listed[-1]} have changed"
