"""What made a cache, part by part, so that a change can be named. Snapshots store it."""

from collections.abc import Mapping

import msgspec

from swapper.system.hashing import digest

Parts = dict[str, str]  # a digest of each thing that shapes a cache, by its name in a sentence
ORDER = "the order of its flags"
IMAGE = "the container's image"  # which the snapshots of releases up to 0.1.0 don't name


class Unseen(Exception):
    """Something that shapes a server's caches is out of sight. It completes "swapper can't see"."""


class Origin(msgspec.Struct, frozen=True):
    model: str  # only to explain with: a model that is renamed keeps its caches
    command: Parts  # known without a process
    server: Parts  # what only the running server tells

    @property
    def identity(self) -> str:
        return digest(self.command, self.server)

    def matches(self, other: "Origin | None") -> bool:
        """Whether this server may take a snapshot of the other's."""
        if other is None or self.command != other.command:
            return False
        ours = dict(self.server)
        if IMAGE not in other.server:
            ours.pop(IMAGE, None)
        return ours == other.server


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [name for name in names if name != ORDER] or names  # a new flag changes that too
