"""Which files of a repository in Hugging Face's cache swapper has made, and which of those it may
delete. Pure.

A path is given within the repository's folder, as `blobs/DIGEST` or `snapshots/COMMIT/NAME`. The
latter is called a link, though on Windows it is the file itself, and has no blob.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from swapper.engines.llama.command.hub import UNFINISHED
from swapper.engines.llama.gguf import shards
from swapper.models import quants
from swapper.models.mentions import Mention
from swapper.models.pulled import Pulled


@dataclass(frozen=True)
class Reason:
    """Why a file is kept."""

    text: str
    is_a_configs: bool = False  # then the user can lift it there

    @classmethod
    def named_in(cls, mention: Mention) -> "Reason":
        return cls(f"{mention.by} names it", is_a_configs=True)


@dataclass(frozen=True)
class Contents:
    times: Mapping[str, int]  # when each file or link was written, in nanoseconds
    blobs: Mapping[str, str]  # the blob that each link leads to
    refs: Mapping[str, str]  # the commit of each branch and tag


@dataclass(frozen=True)
class Verdict:
    doomed: list[str]
    kept: dict[str, Reason]


def is_link(path: str) -> bool:
    return path.startswith("snapshots/")


def commit_of(link: str) -> str:
    return link.split("/")[1]


def is_weights(link: str) -> bool:
    return is_link(link) and link.endswith(".gguf") and not quants.is_projector(link)


def made_by(record: Pulled, stored_at: int, contents: Contents) -> dict[str, int]:
    """The files that are still as swapper made them for this model, with their times."""
    if record.made is not None:
        return {p: time for p, time in record.made.items() if contents.times.get(p) == time}
    # Such a record also lists the blobs that were only begun. It was stored again after each link.
    made: dict[str, int] = {}
    for blob in (f"blobs/{name}" for name in record.blobs):
        links = [link for link, target in contents.blobs.items() if target == blob]
        own_links = [link for link in links if contents.times[link] <= stored_at]
        is_finished = blob in contents.times and blob + UNFINISHED not in contents.times
        if is_finished and (own_links or not links):
            made |= {path: contents.times[path] for path in (blob, *own_links)}
    return made


def judge(
    unwanted: Collection[str],
    commit: str,
    made: Collection[str],
    contents: Contents,
    mentions: Sequence[Mention],
) -> Verdict:
    """Of the files that swapper has made and no longer needs.

    `commit` is the model's present revision, and `made` has all that swapper has made here.
    """
    kept = {}
    links = [path for path in unwanted if is_link(path)]
    for link in links:
        cause = _why_pinned(link, contents)
        mention = _mention_of(link, mentions)
        if not (cause or mention) and commit and commit_of(link) != commit:
            cause = _why_fetched_whole(commit_of(link), made, contents)
        if cause:
            kept[link] = Reason(cause)
        elif mention:
            kept[link] = Reason.named_in(mention)

    staying = [p for p in contents.times if is_link(p) and (p in kept or p not in unwanted)]
    with_a_model = {commit_of(link) for link in staying if is_weights(link)}
    for link in links:
        if quants.is_projector(link) and commit_of(link) in with_a_model and link not in kept:
            kept[link] = Reason("another model of its revision needs it")
            staying.append(link)

    for blob in (path for path in unwanted if not is_link(path)):
        users = [link for link in staying if contents.blobs.get(link) == blob]
        naming = [m for m in mentions if any(path.endswith(blob) for path in m.paths)]
        if users:
            kept[blob] = kept.get(users[0], Reason("another program has fetched it too"))
        elif naming:
            kept[blob] = Reason.named_in(naming[0])
    doomed = [path for path in unwanted if path not in kept]
    return Verdict(sorted(doomed, reverse=True), kept)  # links first, so that none ever dangles


def _why_pinned(link: str, contents: Contents) -> str:
    for ref, commit in contents.refs.items():
        if ref != "main" and commit == commit_of(link):
            return f'another program has pinned its revision as "{ref}"'
    return ""


def _mention_of(link: str, mentions: Sequence[Mention]) -> Mention | None:
    """A container's command names the revision in a mount, and the file elsewhere."""
    first_part = Path(shards(Path(link))[0].name)  # so that its case counts as the system has it
    for mention in mentions:
        has_revision = any(f"snapshots/{commit_of(link)}" in path for path in mention.paths)
        if has_revision and any(Path(Path(path).name) == first_part for path in mention.paths):
            return mention
    return None


def _why_fetched_whole(commit: str, made: Collection[str], contents: Contents) -> str:
    """A program that pins a commit leaves no ref, but a listing or files that are not models."""
    theirs = (p for p in contents.times if p.startswith(f"snapshots/{commit}/") and p not in made)
    is_listed = f"trees/{commit}.json" in contents.times
    if is_listed or any(not path.endswith(".gguf") for path in theirs):
        return "another program has fetched its revision too"
    return ""
