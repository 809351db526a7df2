"""Which file gets which name, so that no name moves to another file by itself. Pure.

A claim outlasts its file. Of several claims to a name the oldest holds, and new ones are only added
at the end, so a swapper that serves other folders can't change who holds a name in these.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count

import msgspec
from msgspec.structs import replace

from swapper.models.naming import short_aliases


class Claim(msgspec.Struct, frozen=True):
    name: str
    owner: str  # the file's path, with * for its revision; in Ollama's store, the manifest's
    revision: str = ""  # that it was last served from
    stamp: tuple[int, ...] = ()  # by which the file is known again after a move


@dataclass(frozen=True)
class Claimant:
    """A model that can be served now."""

    owner: str
    ids: tuple[str, ...]  # it gets the first that it can
    aliases: tuple[str, ...] = ()  # it gets all that it can
    is_in_a_store: bool = False
    revision: str = ""
    stamp: tuple[int, ...] = ()
    keeps_its_tag: bool = False  # its first REPO:TAG stays its id, whatever it would get today
    reserved: tuple[str, ...] = ()  # those of its names that it gets before any other file

    @property
    def wishes(self) -> tuple[str, ...]:
        """The names that it would have if it were alone, and its longer ids."""
        short = () if self.is_in_a_store else short_aliases(self.ids[0])
        return *self.ids, *short, *self.aliases


@dataclass(frozen=True)
class Grants:
    names: dict[str, tuple[str, ...]]  # by owner: the id, and then the aliases
    withheld: dict[str, str]  # the names of absent files, with the id of a model that wants each
    claims: list[Claim]  # all of them, to be stored


def grant(
    claimants: Sequence[Claimant],
    claims: Sequence[Claim],
    in_scope: Collection[str],
    gone: Collection[str] = (),
) -> Grants:
    """The earlier claimant wins a name that is free.

    `in_scope` has the owners that would be served if their files were there. `gone` has other
    owners whose files no longer exist, as when a shell has made the paths from a pattern. Their
    names can go to a new file, but not to one that had to make do with another name.
    """
    present = {claimant.owner for claimant in claimants}
    claims = [_brought_up_to_date(claim, claimants, present, in_scope) for claim in claims]
    register = _Register(claims, present.union(in_scope), gone)

    in_folders = [claimant for claimant in claimants if not claimant.is_in_a_store]
    for claimant in in_folders:
        register.reserve(claimant)
    for claimant in in_folders:
        register.give_id(claimant)
    for claimant in in_folders:
        register.give(claimant, short_aliases(register.names[claimant.owner][0]))
    for claimant in in_folders:
        register.give(claimant, claimant.aliases)
    for claimant in claimants:  # one that a folder has too is there twice, and gets both's names
        if claimant.is_in_a_store and not register.is_spare_copy(claimant, present):
            register.give_id(claimant)
    for claimant in claimants:
        if claimant.is_in_a_store and claimant.owner in register.names:
            register.give(claimant, claimant.aliases)

    withheld: dict[str, str] = {}
    for claimant in (claimant for claimant in claimants if claimant.owner in register.names):
        register.give_former_names(claimant)
        names = register.names[claimant.owner]
        claims += [Claim(n, claimant.owner, claimant.revision, claimant.stamp) for n in names]
        for name in claimant.wishes:
            holder = register.holder_of(name)
            if holder is not None and holder not in present:
                withheld.setdefault(name, names[0])
    granted = {owner: tuple(names) for owner, names in register.names.items()}
    return Grants(granted, withheld, list(dict.fromkeys(claims)))


def _brought_up_to_date(
    claim: Claim, claimants: Sequence[Claimant], present: Collection[str], in_scope: Collection[str]
) -> Claim:
    """With what its file is like now, and where: one that was only moved keeps its names."""
    may_have_moved = claim.stamp and claim.owner in in_scope and claim.owner not in present
    for claimant in claimants:
        has_moved = (
            may_have_moved and claimant.stamp == claim.stamp and claim.name in claimant.wishes
        )
        if claimant.owner == claim.owner or has_moved:
            return replace(
                claim, owner=claimant.owner, revision=claimant.revision, stamp=claimant.stamp
            )
    return claim


class _Register:
    """Who has which name, while they are given out."""

    def __init__(
        self, claims: Sequence[Claim], in_scope: Collection[str], gone: Collection[str]
    ) -> None:
        self.names: dict[str, list[str]] = {}  # given so far, by owner
        self._holders: dict[str, str] = {}
        self._held: defaultdict[str, list[str]] = defaultdict(list)  # by owner
        self._holders_in_any_case: defaultdict[str, set[str]] = defaultdict(set)
        for claim in claims:
            if claim.owner in in_scope and claim.name not in self._holders:
                self._holders[claim.name] = claim.owner
                self._held[claim.owner].append(claim.name)
                self._holders_in_any_case[claim.name.lower()].add(claim.owner)
        self._lapsed = {claim.name: claim.owner for claim in claims if claim.owner in gone}

    def holder_of(self, name: str) -> str | None:
        return self._holders.get(name) or self._lapsed.get(name)

    def is_spare_copy(self, claimant: Claimant, present: Collection[str]) -> bool:
        """Whether the same model is served from another store, and this copy never was."""
        name = claimant.ids[0]
        holder = self._holders.get(name) or self._holders.get(name.lower())
        return holder in present and holder != claimant.owner and not self._held[claimant.owner]

    def reserve(self, claimant: Claimant) -> None:
        for name in claimant.reserved:
            if self._may_have(claimant, name):
                self._holders[name] = claimant.owner

    def give_id(self, claimant: Claimant) -> None:
        numbered = (f"{claimant.ids[0]}-{number}" for number in count(2))
        wanted = chain(self._kept_id(claimant), claimant.ids, numbered)
        self.give(claimant, [next(name for name in wanted if self._may_have(claimant, name))])

    def _kept_id(self, claimant: Claimant) -> list[str]:
        """The id that it was first served under, unless that was a stopgap such as NAME-2."""
        if not claimant.keeps_its_tag:
            return []
        first = self._held[claimant.owner][:1]
        stopgap = re.compile(rf"{re.escape(claimant.ids[0])}-\d+")
        return [name for name in first if ":" in name and not stopgap.fullmatch(name)]

    def give(self, claimant: Claimant, wanted: Iterable[str]) -> None:
        names = self.names.setdefault(claimant.owner, [])
        for name in wanted:
            if name not in names and self._may_have(claimant, name):
                self._holders[name] = claimant.owner
                names.append(name)

    def give_former_names(self, claimant: Claimant) -> None:
        """They stay as aliases, as when a shorter id has become free or a neighbour has come."""
        self.give(claimant, self._held[claimant.owner])

    def _may_have(self, claimant: Claimant, name: str) -> bool:
        if name in self._holders:
            return self._holders[name] == claimant.owner
        if self._holders_in_any_case[name.lower()] - {claimant.owner}:  # Ollama's API ignores case
            return False
        return name not in self._lapsed or not self._held[claimant.owner]
