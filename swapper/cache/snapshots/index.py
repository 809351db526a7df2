"""The snapshots that exist, by their last use and by their text. Pure."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from swapper.cache.prompts import Prompt, shared_length
from swapper.cache.records import (
    PrefixIndex,
    Record,
    Scope,
    Snapshot,
    TierName,
    is_continued,
    is_useful,
)

FIRST_TURNS_SHARE = 0.1  # of a tier, in which a key's latest first turns count as conversations
_Sized = tuple[Iterable[Snapshot], int]  # with their bytes


@dataclass
class Group:
    """Snapshots that are alike in all that decides who can use them."""

    by_use: dict[Snapshot, None] = field(default_factory=dict)  # least recently used first
    first_turns: dict[Snapshot, None] = field(default_factory=dict)  # those of them, likewise
    size: int = 0
    size_of_first_turns: int = 0

    @property
    def first(self) -> Snapshot:
        return next(iter(self.by_use))


class Index:
    def __init__(self) -> None:
        self._by_tier: defaultdict[TierName, dict[Snapshot, None]] = defaultdict(dict)
        self._bytes: Counter[TierName] = Counter()
        self.superseded: dict[Snapshot, None] = {}
        self._by_use: dict[Snapshot, None] = {}  # least recently used first
        self._by_text: dict[tuple[Path, str], dict[Scope, PrefixIndex]] = {}  # by `_place_of`
        self._groups: defaultdict[object, Group] = defaultdict(Group)

    def __len__(self) -> int:
        return len(self._by_use)

    def __iter__(self) -> Iterator[Snapshot]:
        """All snapshots, the most recently used first."""
        return reversed(self._by_use)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self._by_use

    def oldest_first(self) -> Iterator[Snapshot]:
        return iter(self._by_use)

    def one_offs(self, limit: int) -> Iterator[Snapshot]:
        """The first turns that look like a batch's, in the order in which they should go.

        So a batch takes about its share of the room, and then pushes out only its own.
        """
        return _fullest_first(((g.first_turns, g.size_of_first_turns) for g in self.groups), limit)

    def one_offs_in(self, tier: TierName, limit: int) -> Iterator[Snapshot]:
        """The same within one tier, at a cost that doesn't grow with the others."""
        by_group: defaultdict[object, list[Snapshot]] = defaultdict(list)
        for snapshot in sorted(self.in_tier(tier), key=_used_at):
            group = _group_of(snapshot)
            if snapshot in self._groups[group].first_turns:
                by_group[group].append(snapshot)
        sized = ((found, sum(s.size for s in found)) for found in by_group.values())
        return _fullest_first(sized, limit)

    @property
    def groups(self) -> Collection[Group]:
        return self._groups.values()

    def in_tier(self, tier: TierName) -> Collection[Snapshot]:
        """A view of a tier's snapshots, which follows later changes."""
        return self._by_tier[tier].keys()

    def bytes_in(self, tier: TierName) -> int:
        return self._bytes[tier]

    def in_folder(self, folder: Path) -> Iterator[Snapshot]:
        """A folder's snapshots, the most recently used first."""
        groups = (group for group in self.groups if group.first.path.parent == folder)
        return heapq.merge(
            *(reversed(group.by_use) for group in groups), key=_used_at, reverse=True
        )

    def add(self, snapshots: list[Snapshot]) -> None:
        newest = next(iter(self), None)
        snapshots = sorted(snapshots, key=_used_at)
        for snapshot in snapshots:
            self._by_use[snapshot] = None
            group = self._groups[_group_of(snapshot)]
            group.by_use[snapshot] = None
            group.size += snapshot.size
            if snapshot.record.is_first_turn:
                group.first_turns[snapshot] = None
                group.size_of_first_turns += snapshot.size
            if snapshot.superseded:
                self.superseded[snapshot] = None
            by_scope = self._by_text.setdefault(_place_of(snapshot), {})
            by_scope.setdefault(snapshot.record.scope, PrefixIndex()).add(snapshot)
            self._enter_tier(snapshot)
        if newest and snapshots and snapshots[0].used_at < newest.used_at:
            self._by_use = dict.fromkeys(sorted(self._by_use, key=_used_at))
            for group in (self._groups[key] for key in set(map(_group_of, snapshots))):
                group.by_use = dict.fromkeys(sorted(group.by_use, key=_used_at))
                group.first_turns = dict.fromkeys(sorted(group.first_turns, key=_used_at))

    def remove(self, snapshot: Snapshot) -> None:
        del self._by_use[snapshot]
        self.superseded.pop(snapshot, None)
        self._leave_tier(snapshot)

        group = self._groups[_group_of(snapshot)]
        del group.by_use[snapshot]
        if snapshot in group.first_turns:
            del group.first_turns[snapshot]
            group.size_of_first_turns -= snapshot.size
        group.size -= snapshot.size
        if not group.by_use:
            del self._groups[_group_of(snapshot)]

        by_scope = self._by_text[_place_of(snapshot)]
        by_text = by_scope[snapshot.record.scope]
        by_text.remove(snapshot)
        if not any(by_text):
            del by_scope[snapshot.record.scope]
        if not by_scope:
            del self._by_text[_place_of(snapshot)]

    def note_scan(self, folder: Path, found: list[Snapshot]) -> None:
        """A folder on the disk has turned out to hold these snapshots and no others."""
        for snapshot in list(self.in_folder(folder)):
            if snapshot.tier == "disk":
                self.remove(snapshot)
        self.add(found)

    def note_use(self, snapshot: Snapshot, now: float) -> None:
        snapshot.used_at = now
        group = self._groups[_group_of(snapshot)]
        for by_use in self._by_use, group.by_use, group.first_turns:
            if snapshot in by_use:
                by_use[snapshot] = by_use.pop(snapshot)

    def note_superseded(self, snapshot: Snapshot) -> None:
        snapshot.superseded = True
        if snapshot in self:
            self.superseded[snapshot] = None

    def note_move(self, snapshot: Snapshot, tier: TierName) -> None:
        self._leave_tier(snapshot)
        snapshot.tier = tier
        self._enter_tier(snapshot)

    def _enter_tier(self, snapshot: Snapshot) -> None:
        self._by_tier[snapshot.tier][snapshot] = None
        self._bytes[snapshot.tier] += snapshot.size

    def _leave_tier(self, snapshot: Snapshot) -> None:
        del self._by_tier[snapshot.tier][snapshot]
        self._bytes[snapshot.tier] -= snapshot.size

    def by_scope(self, folder: Path, identity: str) -> Mapping[Scope, PrefixIndex]:
        """The snapshots that a server with this folder and identity could take."""
        return self._by_text.get((folder, identity), {})

    def near_in_any(self, text: bytes) -> Iterator[Snapshot]:
        """The snapshots near a text, whoever made them and for whom. Only to explain a miss."""
        for by_scope in self._by_text.values():
            for by_text in by_scope.values():
                yield from by_text.near(text)

    def likeliest(self, folder: Path, owner: str, prompt: Prompt) -> Snapshot | None:
        """The snapshot that the prompt will get, before its server has told its identity."""
        near: list[Snapshot] = []
        for (its_folder, _), by_scope in self._by_text.items():
            for scope, by_text in by_scope.items():
                if its_folder == folder and scope.owner == owner:
                    near += by_text.near(prompt.text)
        shared = {snapshot: shared_length(snapshot.record.text, prompt.text) for snapshot in near}
        useful = (snapshot for snapshot in shared if is_useful(prompt, shared[snapshot]))
        return max(useful, key=lambda s: (shared[s], s.used_at), default=None)

    def superseded_by(self, newer: Snapshot) -> list[Snapshot]:
        by_text = self.by_scope(newer.path.parent, newer.identity).get(newer.record.scope)
        if by_text is None:
            return []
        near = by_text.candidates(newer.record.text)
        return [s for s in near if s is not newer and _supersedes(newer.record, s.record)]


def _fullest_first(groups: Iterable[_Sized], limit: int) -> Iterator[Snapshot]:
    """Always the oldest of the group that takes the most, until each is down to its share."""
    surpluses = (_surplus(*group, share=limit * FIRST_TURNS_SHARE) for group in groups)
    return (snapshot for _, snapshot in heapq.merge(*surpluses, key=itemgetter(0), reverse=True))


def _surplus(
    oldest_first: Iterable[Snapshot], size: int, *, share: float
) -> Iterator[tuple[int, Snapshot]]:
    """Those whose newer ones alone fill the share, each with the size that was left before it."""
    for snapshot in oldest_first:
        if size - snapshot.size <= share:
            return
        yield size, snapshot
        size -= snapshot.size


def _place_of(snapshot: Snapshot) -> tuple[Path, str]:
    return snapshot.path.parent, snapshot.identity


def _group_of(snapshot: Snapshot) -> object:
    model = snapshot.origin and snapshot.origin.model
    return snapshot.path.parent, snapshot.identity, snapshot.record.scope, model


def _used_at(snapshot: Snapshot) -> float:
    return snapshot.used_at


def _supersedes(newer: Record, older: Record) -> bool:
    if older.ahead:
        return newer.conversation == older.conversation and newer.text != older.text
    if newer.ahead:  # it serves no regeneration, and never goes to the disk
        return False
    if newer.rewound != older.rewound or older.session not in (None, newer.session):
        return False
    shared = shared_length(older.text, newer.text)
    later_turn = newer.prompt_end > older.prompt_end and is_continued(older, newer.text, shared)
    return later_turn or shared == len(older.text)
