"""Choosing among a repository's revisions in Hugging Face's cache. It blocks.

The cache has a folder for each revision, with only the files that were fetched at it. A folder's
time says when a file last came or went, and nothing about which revision is the newer.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from swapper.engines.llama.gguf import shards
from swapper.models import quants, walking

ANY = "*"  # stands for the revision in a path

Served = Mapping[str, str]  # the commit that each file was last served from, by `any_revision`


@dataclass(frozen=True)
class Revision:
    commit: str
    files: Mapping[str, Path]  # the GGUF files, by their names in the repository
    refs: tuple[str, ...] = ()


def is_repository(folder: Path) -> bool:
    return folder.name.startswith("models--")


def folder_of(path: Path) -> Path | None:
    """The folder of the revision that a path lies in, if it lies in one."""
    for parent in path.parents:
        if parent.parent.name == "snapshots" and is_repository(parent.parent.parent):
            return parent
    return None


def any_revision(path: Path) -> str:
    """What a file in a revision's folder is known by, whichever revision that is."""
    folder = folder_of(path)
    assert folder is not None
    return str(walking.real(folder.parent) / ANY / path.relative_to(folder))


def read(repository: Path, notes: list[str]) -> list[Revision]:
    refs: dict[str, list[str]] = {}
    for here, _, names in walking.walk(repository / "refs", notes):
        for path in (here / name for name in names):
            with contextlib.suppress(OSError, ValueError):
                commit = path.read_text(encoding="ascii").strip()
                refs.setdefault(commit, []).append(path.relative_to(repository / "refs").as_posix())
    return [
        Revision(folder.name, walking.gguf_files(folder, notes), tuple(refs.get(folder.name, ())))
        for folder in walking.children(repository / "snapshots", notes)
    ]


def choose(
    name: str, revisions: Sequence[Revision], served: Served, notes: list[str]
) -> Revision | None:
    """The one revision that gives a model both its weights and its projector.

    `name` is that of its first file. Once it has been served, it moves only to where main leads.
    """
    holding = [revision for revision in revisions if name in revision.files]
    path = holding[0].files[name]
    last = served.get(any_revision(path))
    allowed = [r for r in holding if last in (None, r.commit) or "main" in r.refs]
    if not allowed:
        cause = "the revision that it was served from is gone or can't be read"
        notes.append(f"Skipped {path}: {cause}. Fetch it again.")
        return None

    def rank(revision: Revision) -> tuple[bool, bool, bool]:
        lacks_a_part = any(map(walking.is_gone, shards(revision.files[name])))
        return lacks_a_part, "main" not in revision.refs, not revision.refs

    def weights(revision: Revision) -> list[Path]:
        return [walking.real(part) for part in shards(revision.files[name])]

    best = min(allowed, key=rank)
    alike = [best, *(revision for revision in holding if weights(revision) == weights(best))]
    for revision in alike:
        if quants.projector_of(name, revision.files):
            return revision
    if any(quants.projector_of(name, revision.files) for revision in revisions):
        cause = "it is from another revision than the weights. Fetch both again"
        notes.append(f"Skipped the projector of {best.files[name]}: {cause}.")
    return best


def chosen_files(repository: Path, served: Served, notes: list[str]) -> list[Path]:
    """Each model's first file once, and the projectors of the revisions that those are in."""
    revisions = read(repository, notes)
    names = {name for revision in revisions for name in revision.files}
    firsts = {quants.first_part(name) for name in names if not quants.is_projector(name)}
    files: list[Path] = []
    for name in sorted(firsts & names):
        if revision := choose(name, revisions, served, notes):
            files.append(revision.files[name])
            files += [path for other, path in revision.files.items() if quants.is_projector(other)]
    return list(dict.fromkeys(files))
