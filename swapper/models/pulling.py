"""Fetching a model from Hugging Face into its cache. It blocks, and raises CommandError.

huggingface_hub knows the addresses, the token and the files. Its own download starts afresh after
an interruption, so the bytes are fetched here, into files that llama.cpp's -hf would resume too.
"""

import contextlib
import difflib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub import constants, errors

from swapper.config.types import is_pattern
from swapper.config.units import format_size
from swapper.engines.llama.command.hub import UNFINISHED
from swapper.errors import CommandError, printable, quote
from swapper.models import name_book, pulled, quants, removal, revisions, scan
from swapper.models.kinds import Kind
from swapper.models.mentions import Mention
from swapper.models.offer import DIGEST, REPOSITORY, Offer, credentials
from swapper.models.pulled import Pulled
from swapper.models.repository import Repository
from swapper.system import presence
from swapper.system.devices import HOST, Memory
from swapper.system.download import TIMEOUT, Download, check_room
from swapper.system.file_system import patiently
from swapper.system.retries import OnWait, Retries, unheard

_STATUS_FIXES = {
    401: "Your token is refused. Correct HF_TOKEN, or run `hf auth login`",
    403: "Its page, {page}, says why, unless your token lacks the right to read it",
    429: "Wait a few minutes. With a token in HF_TOKEN, the Hub allows more requests",
}
constants.HF_HUB_DISABLE_TELEMETRY = True


@dataclass(frozen=True)
class File:
    name: str
    blob: Path
    link: Path  # in its revision's folder, where a cache without links has the file and no blob
    download: Download

    @property
    def place(self) -> Path | None:
        """Where its bytes are, if they have been fetched."""
        return next(filter(presence.exists, (self.blob, self.link)), None)


@dataclass(frozen=True)
class Plan:
    record: Pulled
    commit: str
    files: list[File]
    reason: str  # for the choice of its quantisation, if none was named

    def run(
        self,
        on_progress: Callable[[File, int], None],
        mentions: Callable[[], Sequence[Mention]],
        on_wait: OnWait = unheard,
    ) -> list[str]:
        """`mentions` is asked last, as a download may take hours. Returns notes on old files."""
        repository = Repository(self.record.folder)
        try:
            with repository.working_on(self.record):
                pull = _Pull(self, repository)
                for file in self.files:
                    pull.fetch(file, on_progress, on_wait)
                with repository.changing_links():
                    pull.check()
                    pull.link()
                    pull.take_names()
                    return pull.clear_replaced(mentions)
        except BlockingIOError:
            raise CommandError(
                f"{self.record.name} is being fetched already. Wait for that."
            ) from None
        except OSError as error:
            cause = f"Can't write {error.filename or self.record.folder}: {error.strerror}"
            raise CommandError(f"{cause}. What was fetched is kept for the next try.") from None


class _Pull:
    """The steps of one pull. Until `link`, the model is served as it was before."""

    def __init__(self, plan: Plan, repository: Repository) -> None:
        self._plan = plan
        self._repository = repository
        self._links = {f"snapshots/{plan.commit}/{file.name}": file for file in plan.files}
        self._wanted = [*self._links, *(f"blobs/{file.blob.name}" for file in plan.files)]
        self._made: dict[str, int] = {}
        self._former_owner = ""  # of its names, until `link` has replaced that file
        self._record = Pulled(plan.record.repository, plan.record.quant, plan.record.folder)
        # The record of a copy in another cache stays until this copy works.
        self._has_copy_elsewhere = any(
            other.path == self._record.path and other.folder != self._record.folder and other.blobs
            for other in pulled.read_all()
        )
        with repository.changing_links():
            self._take_over_records()
            self._store()

    def _take_over_records(self) -> None:
        """The model's earlier one, and from the others the files that it shares with them."""
        for other in self._repository.records(self._repository.contents()):
            made = other.made or {}
            if other.path == self._record.path:
                self._record = other
                self._made |= made
            else:
                self._made |= {path: time for path, time in made.items() if path in self._wanted}

    def _is_ours(self, file: File) -> bool:
        """Whether swapper has fetched the file, or is about to."""
        place = file.place
        return not place or place.relative_to(self._repository.folder).as_posix() in self._made

    def _store(self) -> None:
        ours = [file.blob.name for file in self._plan.files if self._is_ours(file)]
        self._record.blobs = list(dict.fromkeys([*self._record.blobs, *ours]))
        self._record.made = self._made
        if not self._has_copy_elsewhere:
            self._record.store()

    def fetch(self, file: File, on_progress: Callable[[File, int], None], on_wait: OnWait) -> None:
        file.blob.parent.mkdir(parents=True, exist_ok=True)
        with self._repository.locked(file.blob.name):
            if not file.place:
                self._copy_from_another_revision(file, on_wait)
                file.download.run(partial(on_progress, file), on_wait)
                self._made[f"blobs/{file.blob.name}"] = file.download.part.stat().st_mtime_ns
                self._store()
                patiently(lambda: file.download.part.replace(file.blob))
        on_progress(file, file.download.size)

    def _copy_from_another_revision(self, file: File, on_wait: OnWait) -> None:
        """Without blobs, a file that a new revision has left as it was would be fetched again."""
        download = file.download
        if download.sha256 and not download.done:
            same = self._repository.copy_of(
                download.size, download.sha256, lambda path: on_wait(f"Comparing with {path}.")
            )
            if same:
                shutil.copyfile(same, download.part)

    def check(self) -> None:
        """That the files are a whole model. A digest only shows that they are as uploaded."""
        firsts = dict.fromkeys(quants.first_part(file.name) for file in self._plan.files)
        for name, kind in zip(firsts, (Kind.MODEL, Kind.PROJECTOR), strict=False):
            try:
                scan.check_name(name)
                scan.read_parts([part.place or part.blob for part in self._parts_of(name)], [kind])
            except ValueError as reason:
                raise self._refusal(name, str(reason)) from None

    def _parts_of(self, first: str) -> list[File]:
        return [file for file in self._plan.files if quants.first_part(file.name) == first]

    def _refusal(self, name: str, reason: str) -> CommandError:
        """It deletes the faulty file, if swapper has made it and no revision has it yet."""
        contents = self._repository.contents()
        parts = self._parts_of(name)
        blobs = (f"blobs/{file.blob.name}" for file in parts)
        unused = [b for b in blobs if b in self._made and b not in contents.blobs.values()]
        self._repository.delete(unused, contents)
        cause = f"{name} of {self._record.repository} can't be served: {reason}"
        fix = "Try again when the repository has been corrected, or choose another quantisation"
        if len(unused) < len(parts):
            fix = "If the copy in the cache is damaged, delete it with `hf cache rm` and try again"
        return CommandError(f"{cause}. What you had is unchanged. {fix}.")

    def link(self) -> None:
        """The projector comes first, so that no server finds the model without it."""
        self._take_over_records()  # another model's pull may have fetched the projector meanwhile
        linked = set(self._repository.contents().blobs.values())
        for path, file in reversed(self._links.items()):
            blob = f"blobs/{file.blob.name}"
            is_shared = blob in linked or sum(f.blob == file.blob for f in self._plan.files) > 1
            may_move = blob in self._made and not is_shared
            if may_move and not presence.exists(file.link):  # a file that moves keeps its time
                self._made[path] = self._made[blob]
                self._store()
            time = self._repository.link(path, file.blob, may_move=may_move)
            if time is not None:
                self._made[path] = time
        self._former_owner = _owner(self._record)
        self._record.commit = self._plan.commit
        self._record.asked_as = sorted({*self._record.asked_as, *self._plan.record.asked_as})
        self._record.files = [file.name for file in self._plan.files]
        self._has_copy_elsewhere = False
        self._store()
        self._repository.point_main_at(self._plan.commit)

    def take_names(self) -> None:
        """The user has asked for this file by them, so another store's copy gives them up."""
        asked_as = self._plan.record.asked_as
        for other in pulled.read_all():
            if other.path != self._record.path and set(other.asked_as).intersection(asked_as):
                other.asked_as = [name for name in other.asked_as if name not in asked_as]
                other.store()
        owner = _owner(self._record)
        with contextlib.suppress(OSError):  # then they stay with the file that has them
            name_book.free([*self._record.spellings, *asked_as])
            if self._former_owner not in ("", owner):
                name_book.hand_over(self._former_owner, owner, self._plan.commit)

    def clear_replaced(self, mentions: Callable[[], Sequence[Mention]]) -> list[str]:
        has_replaced = any(path not in self._wanted for path in self._made)
        try:
            found = mentions() if has_replaced else []
            return removal.clear_replaced(self._record, self._wanted, found)
        except CommandError as error:
            return [str(error)]
        except OSError as error:
            return [f"Kept the older files, because of {error.filename}: {error.strerror}."]


def _owner(record: Pulled) -> str:
    """What the name book knows a pulled model's file by, if the record tells."""
    if not record.files:
        return ""
    return revisions.any_revision(Path(record.folder, "snapshots", record.commit, record.files[0]))


def plan(name: str, budget: Memory, on_wait: OnWait = unheard) -> Plan:
    repository, asked = pulled.split_name(name)
    if not REPOSITORY.fullmatch(repository) or re.search(r"--|\.\.", repository):
        example = "ggml-org/gemma-3-1b-it-GGUF:Q4_K_M; Ollama's own library is not reached"
        raise CommandError(f"{quote(name)} is no Hugging Face repository. Write it like {example}.")
    retries = Retries(on_wait)
    with _explained(repository):
        while True:
            try:
                return _plan(repository, asked, budget)
            except errors.HfHubHTTPError as error:
                if not _has_waited_as_asked(error, retries):
                    raise


def _has_waited_as_asked(error: errors.HfHubHTTPError, retries: Retries) -> bool:
    """After a refusal of too many requests. huggingface_hub may have another HTTP library."""
    reply = error.response
    request = httpx.Request("GET", constants.ENDPOINT)
    same = httpx.Response(reply.status_code, headers=dict(reply.headers), request=request)
    return same.status_code == 429 and retries.wait_as_asked(same)


def _plan(repository: str, asked: str, budget: Memory) -> Plan:
    offer = Offer.of(repository)
    earlier = _pulled_before(offer)
    if asked:
        tag = offer.tag_for(asked, {record.quant: tag for tag, record in earlier.items()})
        reason = ""
    else:
        tag, reason = _choose(offer, budget, earlier)
    files = [_file(offer, name) for name in offer.files_of(tag)]
    missing = (f.download.size - f.download.done for f in files if not f.place)
    check_room(offer.folder.parent, sum(missing), "HF_HOME")
    record = Pulled(offer.repository, _tag_to_record(offer, tag, earlier), str(offer.folder))
    as_asked = ":".join(filter(None, (repository, asked)))
    if as_asked not in record.spellings and not is_pattern(as_asked):
        record.asked_as = [as_asked]
    return Plan(record, offer.commit, files, reason)


def _tag_to_record(offer: Offer, tag: str, earlier: Mapping[str, Pulled]) -> str:
    """A model keeps the tag that it was first pulled under, and no other model gets that."""
    if tag in earlier:
        return earlier[tag].quant
    if any(record.quant.lower() == tag.lower() for record in earlier.values()):
        return quants.as_tag(quants.stem_of(offer.models[tag][0]))
    return tag


def _pulled_before(offer: Offer) -> dict[str, Pulled]:
    """The records of this repository's models, by the tags that those have today."""
    found = {}
    for record in pulled.read_all():
        if record.repository == offer.repository:
            by_file = [tag for tag in offer.models if offer.has_copy(tag, record.files)]
            tags = by_file or quants.matching(record.quant, offer.models)
            if len(tags) == 1:
                found[tags[0]] = record
    return found


def _file(offer: Offer, name: str) -> File:
    url = offer.url(name)
    facts = hub.get_hf_file_metadata(url, timeout=TIMEOUT)
    if not DIGEST.fullmatch(etag := facts.etag or "") or facts.size is None:
        raise CommandError(f"{url} gives no digest or no size. Check HF_ENDPOINT.")
    blob = offer.folder / "blobs" / etag
    download = Download(url, blob.with_name(etag + UNFINISHED), facts.size, headers=credentials())
    if len(etag) == 64:
        download = replace(download, sha256=etag)
    return File(name, blob, offer.folder / "snapshots" / offer.commit / name, download)


def _choose(offer: Offer, budget: Memory, pulled_before: Collection[str]) -> tuple[str, str]:
    """A tag, and the reason for it."""
    whole = [tag for tag, parts in offer.models.items() if not quants.missing_parts(parts)]
    sizes = {}
    for tag in whole or offer.models:
        names = offer.files_of(tag)  # of which a mirror may list no sizes
        sizes[tag] = sum(offer.sizes[n] or _file(offer, n).download.size for n in names)
    on_gpus = sum(size for device, size in budget.items() if device != HOST)
    room = on_gpus or budget.get(HOST, 0)
    where = "GPU memory" if on_gpus else "RAM"
    limit = f"the budget of {format_size(room)} of {where}"
    best = quants.best(sizes, room, on_gpu=bool(on_gpus))
    own = [tag for tag in pulled_before if tag in sizes]
    if own and best not in own:
        quant = max(own, key=sizes.__getitem__)
        return quant, f"Chose {quant}, as that was pulled before. Name another to fetch it."
    if best:
        rule = "the largest" if sizes[best] == max(sizes.values()) else "the best"
        fits = f"{rule} that fits {limit} with room for a context"
        return best, f"Chose {best} ({format_size(sizes[best])}), {fits}."
    shown = ", ".join(
        f"{q} ({format_size(sizes[q])})" for q in sorted(sizes, key=sizes.__getitem__)
    )
    fix = f"Choose a smaller model, or name one to pull it anyway: {shown}"
    raise CommandError(f"No file of {offer.repository} fits {limit}. {fix}.")


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    token = "give your token in HF_TOKEN, or run `hf auth login`"
    token += ". The token that is set was not enough" * ("HF_TOKEN" in os.environ)
    page = f"{constants.ENDPOINT}/{repository}"
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise CommandError("HF_HUB_OFFLINE forbids downloads. Unset it to pull.") from None
    except errors.GatedRepoError:
        raise CommandError(
            f"{repository} is gated. Accept its terms at {page}, and {token}."
        ) from None
    except CommandError:
        raise
    except Exception as error:  # its releases differ in their HTTP library, and so in these
        if _is_missing(error):
            like = _similar(repository)
            hint = f" Did you mean one of: {', '.join(like)}?" if like else ""
            cause = f"There is no repository {repository}.{hint}"
            raise CommandError(f"{cause} If it is private, {token}.") from None
        cause = printable(str(error).strip().partition("\n")[0] or type(error).__name__)
        if isinstance(error, OSError) and error.filename:
            raise CommandError(
                f"Can't use {error.filename}: {error.strerror}. Check HF_HOME."
            ) from None
        cause = cause.rstrip(".")
        fix = "Check the network, and HF_ENDPOINT if you use a mirror"
        if isinstance(error, errors.HfHubHTTPError):
            fix = _STATUS_FIXES.get(error.response.status_code, fix).format(page=page)
        raise CommandError(
            f"{constants.ENDPOINT} did not give {repository}: {cause}. {fix}."
        ) from None


def _is_missing(error: Exception) -> bool:
    """A stranger gets a 401 for a missing repository. The library knows that only over HTTPS."""
    if isinstance(error, errors.RepositoryNotFoundError):
        return True
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    had_token = "authorization" in error.response.request.headers
    return error.response.status_code == 401 and not had_token


def _similar(repository: str) -> list[str]:
    """The owner's, or else anyone's of that name."""
    owner, _, name = repository.partition("/")
    with contextlib.suppress(Exception):  # a mirror may not search
        own = [model.id for model in hub.list_models(author=owner, filter="gguf", limit=1000)]
        close = difflib.get_close_matches(repository, own, n=3, cutoff=0.8)
        found = close or [
            model.id for model in hub.list_models(search=name, filter="gguf", limit=3)
        ]
        return list(map(printable, found))
    return []
