"""Deleting a pulled model, or the files that an update has replaced. It blocks."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from swapper.engines.llama.command.hub import UNFINISHED
from swapper.errors import CommandError
from swapper.models import name_book, ownership, pulled
from swapper.models.mentions import Mention
from swapper.models.ownership import Contents, Verdict
from swapper.models.pulled import Pulled
from swapper.models.repository import Repository
from swapper.system.file_system import is_in_use


class InUse(CommandError):
    """The system won't delete a model's file while a program has it open."""


@dataclass(frozen=True)
class _Clearance:
    contents: Contents
    verdict: Verdict
    unfinished: list[str]  # the blobs whose unfinished downloads go
    made: dict[str, int]  # for this model

    def carry_out(self, repository: Repository) -> None:
        repository.delete(self.verdict.doomed, self.contents)
        repository.delete_unfinished(self.unfinished)

    def notes(self, repository: Repository) -> list[str]:
        """One for each file that stays. A blob goes by the name of its link, if that stays too."""
        kept = self.verdict.kept
        linked = {self.contents.blobs.get(path) for path in kept}
        named = (path for path in kept if path not in linked)
        return [f"Kept {repository.folder / path}, as {kept[path].text}." for path in named]


def _clearance(record: Pulled, wanted: Sequence[str], mentions: Sequence[Mention]) -> _Clearance:
    """Of all that was made for the model but `wanted`. What other models share is left to them."""
    repository = Repository(record.folder)
    contents = repository.contents()
    made: dict[str, int] = {}
    shared: set[str] = set()
    begun = set(record.blobs)
    for other in repository.records(contents):
        if other.path == record.path:
            made = other.made or {}
        else:
            shared.update(other.made or ())
            begun.difference_update(other.blobs)
    unwanted = [path for path in made if path not in wanted and path not in shared]
    verdict = ownership.judge(unwanted, record.commit, shared.union(made), contents, mentions)
    return _Clearance(contents, verdict, sorted(begun), made)


def clear_replaced(record: Pulled, wanted: Sequence[str], mentions: Sequence[Mention]) -> list[str]:
    """After a pull, and under its locks. Returns notes on what stays. Raises OSError."""
    repository = Repository(record.folder)
    clearance = _clearance(record, wanted, mentions)
    clearance.carry_out(repository)
    staying = {*wanted, *clearance.verdict.kept}
    record.made = {path: time for path, time in clearance.made.items() if path in staying}
    moved = {path for path in wanted if path not in clearance.contents.times}  # to their links
    record.blobs = [blob for blob in record.blobs if f"blobs/{blob}" in {*record.made, *moved}]
    record.store()
    return clearance.notes(repository)


def size_to_free(record: Pulled, mentions: Sequence[Mention]) -> int:
    """Raises CommandError if the model can't be removed."""
    with _explained(record):
        clearance = _whole(record, mentions)
        parts = (f"blobs/{blob}{UNFINISHED}" for blob in clearance.unfinished)
        paths = (p for p in (*clearance.verdict.doomed, *parts) if p in clearance.contents.times)
        return sum((Repository(record.folder).folder / path).lstat().st_size for path in paths)


def remove(record: Pulled, mentions: Sequence[Mention]) -> list[str]:
    """Returns notes on what stays. Raises CommandError."""
    repository = Repository(record.folder)
    with _explained(record), repository.working_on(record), repository.changing_links():
        clearance = _whole(record, mentions)
        clearance.carry_out(repository)
        repository.delete_if_empty()
        with contextlib.suppress(OSError):  # then the names stay reserved, which loses nothing
            name_book.free([*record.spellings, record.repository])
        record.path.unlink(missing_ok=True)
    blobs = (f"blobs/{blob}" for blob in record.blobs)
    theirs = [b for b in blobs if b in clearance.contents.times and b not in clearance.made]
    notes = [f"Kept {repository.folder / b}, as another program has fetched it." for b in theirs]
    return clearance.notes(repository) + notes


def _whole(record: Pulled, mentions: Sequence[Mention]) -> _Clearance:
    """Raises CommandError if somebody else needs the model's present weights."""
    if not record.blobs:  # another program had fetched them all
        raise CommandError(pulled.not_pulled(record.name))
    clearance = _clearance(record, (), mentions)
    kept = clearance.verdict.kept
    for link in filter(ownership.is_weights, clearance.made):
        is_present = record.commit in ("", ownership.commit_of(link))
        reason = kept.get(link) or kept.get(clearance.contents.blobs.get(link, ""))
        if is_present and reason:
            fix = "Use `hf cache rm` to delete it all the same"
            if reason.is_a_configs:
                fix = "Change that and have that swapper read it again, or use `hf cache rm`"
            raise CommandError(f"{record.name} was kept, as {reason.text}. {fix}.")
    return clearance


def free_lost_name(name: str) -> bool:
    """Whether it was the name of a file that is gone, and now is free. Raises CommandError."""
    if pulled.split_name(name)[1] and pulled.find(name):
        return False  # removing that model frees it
    try:
        return name_book.free_if_lost(name)
    except OSError as error:
        raise CommandError(f"Can't use {error.filename}: {error.strerror}. Correct that.") from None


@contextlib.contextmanager
def _explained(record: Pulled) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise CommandError(f"{record.name} is being fetched. Stop that first.") from None
    except OSError as error:
        cause = f"Can't delete {record.name}, because of {error.filename}: {error.strerror}"
        if is_in_use(error):
            raise InUse(f"{cause}. Stop the program that has it open, and try again.") from None
        raise CommandError(f"{cause}. Correct that, and try again.") from None
