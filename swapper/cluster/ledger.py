"""What a cluster has forgotten and when, for the nodes that were away at the time. Pure.

It holds keyed hashes and times, and no text. Merging two ledgers gives the same in any order.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

VERSION = 1
MOST_NOTES = 2000
# In place of a name's hash:
EVERYTHING = -1
DROPPED = -2  # the latest of the owner's notes that had to make room


class Subject(NamedTuple):
    owner: int  # the hash of an API key's digest
    name: int  # the hash of a conversation's id or of a session's name


Ledger = Mapping[Subject, float]  # when each was last forgotten, in wall-clock time


def merged(first: Ledger, second: Ledger) -> Ledger:
    notes = dict(first)
    for subject, at in second.items():
        notes[subject] = max(at, notes.get(subject, at))
    return _bounded({s: at for s, at in notes.items() if not _is_implied(s, at, notes)})


def _is_implied(subject: Subject, at: float, notes: Ledger) -> bool:
    """Whether a wider note of the same owner stands for this one."""
    if subject.name == EVERYTHING:
        return False
    if at <= notes.get(Subject(subject.owner, EVERYTHING), -math.inf):
        return True
    return subject.name != DROPPED and at <= notes.get(Subject(subject.owner, DROPPED), -math.inf)


def _bounded(notes: dict[Subject, float]) -> Ledger:
    """The owner with the most named notes gives up its oldest, so no key crowds out another."""
    named: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
    for subject, at in sorted(notes.items(), key=lambda note: note[::-1]):
        if subject.name >= 0:
            named[subject.owner].append((at, subject.name))
    while len(notes) > MOST_NOTES and any(named.values()):
        owner = max(named, key=lambda other: (len(named[other]), other))
        at, name = named[owner].pop(0)
        del notes[Subject(owner, name)]
        notes[Subject(owner, DROPPED)] = at
    return dict(heapq.nlargest(MOST_NOTES, notes.items(), key=lambda note: note[::-1]))


def news(heard: Ledger, known: Ledger) -> Ledger:
    """What a node that knows `known` has yet to forget.

    Where it has missed notes that were since dropped, it forgets all that they could have named.
    """
    found: dict[Subject, float] = {}
    seen = {(subject.owner, at) for subject, at in known.items()}
    for subject, at in heard.items():
        if at <= known.get(subject, -math.inf) or _is_implied(subject, at, known):
            continue
        if subject.name != DROPPED:
            found[subject] = max(at, found.get(subject, at))
        elif (subject.owner, at) not in seen:
            everything = Subject(subject.owner, EVERYTHING)
            found[everything] = max(at, found.get(everything, at))
    return found


def forgotten_at(ledger: Ledger, owner: int, names: list[int]) -> float:
    """The last time at which a conversation with these names was forgotten."""
    return max(ledger.get(Subject(owner, name), -math.inf) for name in (EVERYTHING, *names))


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned):
    notes: list[tuple[int, int, float]]


def encode(ledger: Ledger) -> bytes:
    notes = sorted((subject.owner, subject.name, at) for subject, at in ledger.items())
    return msgspec.json.encode(_Stored(VERSION, notes))


def decode(data: bytes) -> Ledger:
    """Raises ValueError."""
    version = msgspec.json.decode(data, type=_Versioned).version
    if version != VERSION:
        raise ValueError(f"it has version {version}, and this node knows {VERSION}")
    notes = msgspec.json.decode(data, type=_Stored).notes
    return {Subject(owner, name): at for owner, name, at in notes}
