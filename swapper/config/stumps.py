"""Telling the stump of a secret from a new secret, without keeping the old one. Pure.

A digest of each of a secret's beginnings would give it away letter by letter. So a trace has only
its length and 5 bits of each of three beginnings. It knows every stump, and takes some shorter new
secrets for stumps too: all that are under 8 characters, and at most 1 in 32 of those that begin
differently. Traces are stored, so their marks are part of a format.
"""

import hashlib
from dataclasses import dataclass

_MARKED_LENGTHS = (8, 16, 32)
_MARK_VALUES = 32


@dataclass(frozen=True)
class Trace:
    length: int
    marks: tuple[int, ...]

    @classmethod
    def of(cls, secret: str) -> "Trace":
        return cls(len(secret), _marks(secret))

    def may_begin_with(self, secret: str) -> bool:
        """Whether this secret may be a stump of the one that left the trace."""
        marks = _marks(secret)
        return len(secret) < self.length and self.marks[: len(marks)] == marks


def _marks(secret: str) -> tuple[int, ...]:
    return tuple(_mark(secret[:length]) for length in _MARKED_LENGTHS if length <= len(secret))


def _mark(beginning: str) -> int:
    text = f"swapper's mark\0{beginning}"
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()[0] % _MARK_VALUES
