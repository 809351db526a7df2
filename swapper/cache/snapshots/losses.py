"""Why conversations have lost their caches, to explain their next misses. It keeps only hashes."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from swapper.cache.prompts import LONG_OPENING, MESSAGE, USER
from swapper.cache.reasons import Reason
from swapper.cache.records import Record, Scope

MOST_KEPT = 4096


class Loss(NamedTuple):
    reason: Reason
    length: int  # of the prompt
    hash: int

    def is_start_of(self, text: bytes) -> bool:
        return self.hash == xxhash.xxh3_64_intdigest(memoryview(text)[: self.length])


class Losses:
    def __init__(self) -> None:
        self._losses: dict[tuple[Path, Scope, int], Loss] = {}  # oldest first

    def note(self, folder: Path, record: Record, cause: str, detail: str = "") -> None:
        """The first cause that is given for a prompt stands. Only admins may see a `detail`."""
        key = _key(folder, record.scope, record.text)
        prompt = record.text[: record.prompt_end]
        loss = Loss(Reason(cause, detail), len(prompt), xxhash.xxh3_64_intdigest(prompt))
        if (earlier := self._losses.pop(key, None)) and earlier.hash == loss.hash:
            loss = earlier
        self._losses[key] = loss
        if len(self._losses) > MOST_KEPT:
            del self._losses[next(iter(self._losses))]

    def take(self, folder: Path, scope: Scope, text: bytes) -> Loss | None:
        """Remove and return the loss of the conversation that opens as `text` does."""
        return self._losses.pop(_key(folder, scope, text), None) if self._losses else None


def _key(folder: Path, scope: Scope, text: bytes) -> tuple[Path, Scope, int]:
    start = max(0, text.find(USER))
    end = text.find(MESSAGE, start + 1, start + LONG_OPENING)
    return folder, scope, xxhash.xxh3_64_intdigest(text[: end if end > 0 else start + LONG_OPENING])
