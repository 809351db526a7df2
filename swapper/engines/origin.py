"""What made a cache, part by part, so that a change can be named. Snapshots store it."""

from collections.abc import Mapping

import msgspec

from swapper.system.hashing import digest

Parts = dict[str, str]  # a digest of each thing that shapes a cache, by its name in a sentence
ORDER = "the order of its flags"


class Origin(msgspec.Struct, frozen=True):
    model: str  # only to explain with: a model that is renamed keeps its caches
    command: Parts  # known without a process
    server: Parts  # what only the running server tells

    @property
    def identity(self) -> str:
        return digest(self.command, self.server)

    def matches(self, other: "Origin | None") -> bool:
        return other is not None and (self.command, self.server) == (other.command, other.server)


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [name for name in names if name != ORDER] or names  # a new flag changes that too
