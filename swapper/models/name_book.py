"""The names that found models have been served under, in the state folder. It blocks."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from swapper.models import claims, moves, revisions, walking
from swapper.models.claims import Claim, Claimant, Grants
from swapper.system import locks
from swapper.system.storage import state_home, write_atomically

VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _Book(_Versioned):
    claims: list[Claim]


class NameBook:
    def __init__(self, *, may_write: bool) -> None:
        self._may_write = may_write
        self._claims: list[Claim] = []  # as last seen, for when the file can't be read or written
        self._has_unsaved = False

    def served_revisions(self) -> revisions.Served:
        return {claim.owner: claim.revision for claim in self._load() if claim.revision}

    def owners(self) -> set[str]:
        """The files that have been served."""
        return {claim.owner for claim in self._load()}

    def grant(
        self, claimants: Sequence[Claimant], scope: Sequence[Path], notes: list[str]
    ) -> Grants:
        """`scope` has the folders and files that are served."""
        grants = _grant(claimants, self._load(), scope)
        if self._may_write and (grants.claims != self._claims or self._has_unsaved):
            try:
                with _locked():
                    stored = _read()  # another swapper may have added to it
                    unsaved = self._claims if self._has_unsaved else []
                    grants = _grant(claimants, [*unsaved, *stored], scope)
                    _write(grants.claims)
                self._has_unsaved = False
            except OSError as error:
                self._has_unsaved = True
                cause = f"The models' names can't be noted in {_path()}: {error.strerror}"
                notes.append(f"{cause}. Correct that, or a name may move at the next start.")
            self._claims = grants.claims
        return grants

    def _load(self) -> list[Claim]:
        if not self._has_unsaved:
            with contextlib.suppress(OSError):
                self._claims = _read()
        return self._claims


def free(names: Collection[str]) -> None:
    """Let any file take these names, in whatever case. Raises OSError."""
    folded = {name.lower() for name in names}
    _drop([claim for claim in _read() if claim.name.lower() in folded])


def hand_over(old_owner: str, new_owner: str, revision: str) -> None:
    """Give a file's names to the file that has replaced it. Raises OSError."""
    with _locked():
        known = _read()
        _write([Claim(c.name, new_owner, revision) if c.owner == old_owner else c for c in known])


def free_if_lost(name: str) -> bool:
    """Free all the names of a file that had this one and is gone. Raises OSError."""
    known = _read()
    lost = {claim.owner for claim in known if claim.name == name and _has_lost_its_file(claim)}
    _drop([claim for claim in known if claim.owner in lost])
    return bool(lost)


def _drop(doomed: Sequence[Claim]) -> None:
    pairs = {(claim.name, claim.owner) for claim in doomed}
    if pairs:
        with _locked():
            _write([claim for claim in _read() if (claim.name, claim.owner) not in pairs])


def _grant(claimants: Sequence[Claimant], known: Sequence[Claim], scope: Sequence[Path]) -> Grants:
    places = {str(place) for place in scope}
    folders = tuple(map(moves.as_prefix, scope))

    def is_in_scope(claim: Claim) -> bool:
        return claim.owner in places or claim.owner.startswith(folders)

    elsewhere = [claim for claim in known if not is_in_scope(claim)]
    in_folders = [claimant for claimant in claimants if not claimant.is_in_a_store]
    known = [*known, *moves.carried_over(in_folders, known, elsewhere, _has_lost_its_file)]
    in_scope = {claim.owner for claim in known if is_in_scope(claim)}
    # Only contested names are looked up, so that disks which aren't served can sleep.
    wished = {name for claimant in claimants for name in claimant.wishes}
    wished -= {claim.name for claim in known if claim.owner in in_scope}
    gone = {claim.owner for claim in known if claim.name in wished and _has_lost_its_file(claim)}
    return claims.grant(claimants, known, in_scope, gone)


def _has_lost_its_file(claim: Claim) -> bool:
    if not claim.revision:
        return walking.is_gone(Path(claim.owner))
    snapshots, _, name = claim.owner.partition(os.sep + revisions.ANY + os.sep)
    unread: list[str] = []
    folders = walking.children(Path(snapshots), unread)
    return not unread and all(walking.is_gone(folder / name) for folder in folders)


def _path() -> Path:
    return state_home() / "model-names.json"


def _read() -> list[Claim]:
    """A damaged file counts as empty. Raises OSError, also for a later format, which must stay."""
    try:
        data = _path().read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version != VERSION:
            raise OSError(None, "a later version of swapper has written it", str(_path()))
        return msgspec.json.decode(data, type=_Book).claims
    except (FileNotFoundError, ValueError):
        return []


def _write(known: list[Claim]) -> None:
    """JSON can't hold a path that is not UTF-8."""
    storable = [claim for claim in known if (claim.name + claim.owner).isprintable()]
    write_atomically(_path(), msgspec.json.encode(_Book(VERSION, storable)))


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    _path().parent.mkdir(parents=True, exist_ok=True)
    with locks.lock_file(_path().with_suffix(".lock"), wait=True):
        yield
