"""Carrying claims over to the new place of a folder that was renamed or moved.

The claims are copied, and those of the old place stay, as it may be a disk that comes back.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from msgspec.structs import replace

from swapper.models.claims import Claim, Claimant

IsLost = Callable[[Claim], bool]  # asked as seldom as can be, as it may wake a disk
_LEAST_LIKENESS = 2  # a size alone, or a folder's name alone, is shared by many files


@dataclass(frozen=True)
class _Move:
    """Between two folders, whose paths end in a separator."""

    old: str
    new: str


@dataclass(frozen=True)
class _Match:
    """A claim whose file may be one that is now served from another place."""

    claim: Claim
    likeness: int  # how many of their nearest folders and of the parts of their stamps are equal
    move: _Move


def carried_over(
    claimants: Sequence[Claimant],
    known: Sequence[Claim],
    elsewhere: Sequence[Claim],
    is_lost: IsLost,
) -> list[Claim]:
    """The claims to add to those that are `known`, of which `elsewhere` are out of scope."""
    owners = {claim.owner for claim in known}
    newcomers = [claimant for claimant in claimants if claimant.owner not in owners]
    added: list[Claim] = []
    for move in _likely_moves(newcomers, elsewhere, is_lost):
        for claim in elsewhere:
            owner = move.new + claim.owner.removeprefix(move.old)
            if claim.owner.startswith(move.old) and owner not in owners and is_lost(claim):
                added.append(replace(claim, owner=owner))
        owners.update(claim.owner for claim in added)
    return [*added, *_brought_back(claimants, known, elsewhere, is_lost)]


def _likely_moves(
    newcomers: Sequence[Claimant], elsewhere: Sequence[Claim], is_lost: IsLost
) -> list[_Move]:
    """For each newcomer, the move from the lost namesake that is most like it. The surest first."""
    if not newcomers:
        return []
    namesakes = defaultdict(list)
    for claim in reversed(elsewhere):  # of two that are equally alike, the later place wins
        namesakes[PurePath(claim.owner).name].append(claim)
    found = []
    for newcomer in newcomers:
        matches = [_match(claim, newcomer) for claim in namesakes[PurePath(newcomer.owner).name]]
        for match in sorted(matches, key=lambda match: -match.likeness):
            if match.likeness >= _LEAST_LIKENESS and is_lost(match.claim):
                found.append(match)
                break
    found.sort(key=lambda match: -match.likeness)
    return list(dict.fromkeys(match.move for match in found))


def _match(claim: Claim, namesake: Claimant) -> _Match:
    old = PurePath(claim.owner).parent
    new = PurePath(namesake.owner).parent
    likeness = sum(was == now for was, now in zip(claim.stamp, namesake.stamp, strict=False))
    while old.name and old.name == new.name:
        old = old.parent
        new = new.parent
        likeness += 1
    return _Match(claim, likeness, _Move(as_prefix(old), as_prefix(new)))


def as_prefix(folder: PurePath) -> str:
    """How the paths in a folder begin."""
    return str(folder).rstrip(os.sep) + os.sep


def _brought_back(
    claimants: Sequence[Claimant],
    known: Sequence[Claim],
    elsewhere: Sequence[Claim],
    is_lost: IsLost,
) -> Iterator[Claim]:
    """For the names that the very same file was given while it lay elsewhere."""
    by_stamp = {claimant.stamp: claimant for claimant in claimants if claimant.stamp}
    held = {(claim.name, claim.owner) for claim in known}
    for claim in elsewhere:
        file = by_stamp.get(claim.stamp)
        if file is None or (claim.name, file.owner) in held:
            continue
        if claim.name in file.wishes and is_lost(claim):
            yield replace(claim, owner=file.owner)
