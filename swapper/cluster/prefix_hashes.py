"""Compact fingerprints of prompts, which tell nothing of their text to anyone without the secret.

Each is a keyed hash of a prompt up to some cut. Cuts fall where messages begin and at powers of
two, so two nodes make the same ones without agreeing on anything.
"""

import hashlib
import re
from collections.abc import Sequence

from swapper.cache.prompts import CONTENT
from swapper.cache.records import Record

PrefixHash = tuple[int, int]  # the length in bytes, and the hash

SHORTEST_CUT = 32
ASKED_BOUNDARIES = 64
_BOUNDARY = re.compile(CONTENT)


def _cuts(text: bytes, boundaries: int, powers: int) -> list[int]:
    found = [match.end() for match in _BOUNDARY.finditer(text) if match.end() >= SHORTEST_CUT]
    doubling = [1 << power for power in range(6, len(text).bit_length())]
    return sorted({*found[:2], *found[-boundaries:], *doubling[-powers:]})


class PrefixHasher:
    def __init__(self, secret: str) -> None:
        self._key = hashlib.sha256(b"marks " + secret.encode()).digest()

    def _hashes(self, owner: str, text: bytes, cuts: Sequence[int]) -> list[PrefixHash]:
        digest = hashlib.blake2b(f"{owner} ".encode(), key=self._key, digest_size=6)
        done = 0
        hashes = []
        for cut in cuts:
            digest.update(text[done:cut])
            hashes.append((done := cut, int.from_bytes(digest.digest())))
        return hashes

    def asked(self, owner: str, text: bytes) -> list[PrefixHash]:
        """All that could match, longest first."""
        return self._hashes(owner, text, _cuts(text, ASKED_BOUNDARIES, 32))[::-1]

    def offered(self, owner: str, text: bytes, session: str | None) -> list[int]:
        """A handful: enough for the next turn, an edit of the last, and a shared system prompt."""
        hashes = [h for _, h in self._hashes(owner, text, _cuts(text, 2, 2))]
        return [*hashes, self.name(owner, session)] if session else hashes

    def of_record(self, record: Record) -> list[int]:
        return self.offered(record.scope.owner, record.text[: record.prompt_end], record.session)

    def name(self, owner: str, name: str | bytes) -> int:
        text = b"\0" + (name if isinstance(name, bytes) else name.encode())
        return self._hashes(owner, text, [len(text)])[0][1]
