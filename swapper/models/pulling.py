"""Fetching a model from Hugging Face into its cache. It blocks, and raises CommandError.

huggingface_hub knows the addresses, the token and the files. Its own download starts afresh after
an interruption, so the bytes are fetched here, into files that llama.cpp's -hf would resume too.
"""

import contextlib
import difflib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import constants, errors

from swapper.config.decoding import nearest
from swapper.config.units import format_size
from swapper.engines.llama.command.hub import UNFINISHED
from swapper.engines.llama.gguf import shards
from swapper.errors import CommandError, printable, quote
from swapper.models import name_book, pulled, quants, removal
from swapper.models.mentions import Mention
from swapper.models.pulled import Pulled
from swapper.models.repository import Repository
from swapper.models.scan import read_file
from swapper.system.devices import HOST, Memory
from swapper.system.download import TIMEOUT, Download, check_room
from swapper.system.storage import hub_cache

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
constants.HF_HUB_DISABLE_TELEMETRY = True


@dataclass(frozen=True)
class File:
    name: str
    blob: Path
    download: Download


@dataclass(frozen=True)
class Plan:
    record: Pulled
    commit: str
    files: list[File]
    reason: str  # for the choice of its quantisation, if none was named

    def run(
        self, on_progress: Callable[[File, int], None], mentions: Callable[[], Sequence[Mention]]
    ) -> list[str]:
        """`mentions` is asked last, as a download may take hours. Returns notes on old files."""
        repository = Repository(self.record.folder)
        try:
            with repository.working_on(self.record):
                pull = _Pull(self, repository)
                for file in self.files:
                    pull.fetch(file, on_progress)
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
        self._links = {f"snapshots/{plan.commit}/{file.name}": file.blob for file in plan.files}
        self._wanted = [*self._links, *(f"blobs/{file.blob.name}" for file in plan.files)]
        self._made: dict[str, int] = {}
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

    def _store(self) -> None:
        blobs = (file.blob for file in self._plan.files)
        ours = [b.name for b in blobs if not b.exists() or f"blobs/{b.name}" in self._made]
        self._record.blobs = list(dict.fromkeys([*self._record.blobs, *ours]))
        self._record.made = self._made
        if not self._has_copy_elsewhere:
            self._record.store()

    def fetch(self, file: File, on_progress: Callable[[File, int], None]) -> None:
        file.blob.parent.mkdir(parents=True, exist_ok=True)
        with self._repository.locked(file.blob.name):
            if not file.blob.exists():
                file.download.run(partial(on_progress, file))
                self._made[f"blobs/{file.blob.name}"] = file.download.part.stat().st_mtime_ns
                self._store()
                file.download.part.replace(file.blob)
        on_progress(file, file.download.size)

    def check(self) -> None:
        """That the files are a whole model. A digest only shows that they are as uploaded."""
        with tempfile.TemporaryDirectory() as folder:
            for file in self._plan.files:  # under their names, by which a model's parts are found
                Path(folder, file.name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file.name).symlink_to(file.blob)
            first = self._plan.files[0].name
            projectors = [f.name for f in self._plan.files if quants.is_projector(f.name)]
            for name in (first, *projectors):
                try:
                    read_file(Path(folder, name))
                except ValueError as reason:
                    raise self._refusal(name, str(reason)) from None

    def _refusal(self, name: str, reason: str) -> CommandError:
        """It deletes the faulty file, if swapper has made it and no revision has it yet."""
        contents = self._repository.contents()
        parts = [file for file in self._plan.files if Path(file.name) in shards(Path(name))]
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
        for path, blob in reversed(self._links.items()):
            if (time := self._repository.link(path, blob)) is not None:
                self._made[path] = time
        self._record.commit = self._plan.commit
        self._record.files = [file.name for file in self._plan.files]
        self._has_copy_elsewhere = False
        self._store()
        self._repository.point_main_at(self._plan.commit)

    def take_names(self) -> None:
        """The user has asked for this file by them, so another store's copy gives them up."""
        names = list(self._record.spellings)
        if self._plan.reason:  # it was asked for by its repository alone
            names.append(self._record.repository)
        with contextlib.suppress(OSError):  # then they stay with the file that has them
            name_book.free(names)

    def clear_replaced(self, mentions: Callable[[], Sequence[Mention]]) -> list[str]:
        has_replaced = any(path not in self._wanted for path in self._made)
        try:
            found = mentions() if has_replaced else []
            return removal.clear_replaced(self._record, self._wanted, found)
        except CommandError as error:
            return [str(error)]
        except OSError as error:
            return [f"Kept the older files, because of {error.filename}: {error.strerror}."]


def plan(name: str, budget: Memory) -> Plan:
    repository, asked = pulled.split_name(name)
    if not _REPOSITORY.fullmatch(repository) or re.search(r"--|\.\.", repository):
        example = "ggml-org/gemma-3-1b-it-GGUF:Q4_K_M; Ollama's own library is not reached"
        raise CommandError(f"{quote(name)} is no Hugging Face repository. Write it like {example}.")
    with _explained(repository):
        info = hub.model_info(repository, files_metadata=True, timeout=TIMEOUT)
        repository = info.id if _REPOSITORY.fullmatch(info.id) else repository
        listed = {f.rfilename: f.size for f in info.siblings or () if _is_plain(f.rfilename)}
        if not (choices := quants.by_quant(listed)) or not _HEX.fullmatch(commit := info.sha or ""):
            fix = f"Look for {repository.partition('/')[2]}-GGUF on Hugging Face"
            raise CommandError(f"{repository} has no GGUF model. {fix}.")
        folder = hub_cache(os.environ).absolute() / f"models--{repository.replace('/', '--')}"

        def names_of(quant: str) -> list[str]:
            return [
                *choices[quant],
                *filter(None, [quants.projector_of(choices[quant][0], listed)]),
            ]

        def file(name: str) -> File:
            return _file(repository, commit, folder, name)

        if asked:
            quant = _named(repository, asked, list(choices))
            reason = ""
        else:  # a mirror may list no sizes
            sizes = {
                q: sum(listed[n] or file(n).download.size for n in names_of(q)) for q in choices
            }
            quant, reason = _choose(repository, sizes, budget)
        files = list(map(file, names_of(quant)))
        missing = (f.download.size - f.download.done for f in files if not f.blob.exists())
        check_room(folder.parent, sum(missing), "HF_HOME")
    return Plan(Pulled(repository, quant, str(folder)), commit, files, reason)


def _is_plain(name: str) -> bool:
    """A name from the network must not lead out of its folder."""
    path = PurePosixPath(name)
    return name.isprintable() and not path.is_absolute() and ".." not in path.parts


def _file(repository: str, commit: str, folder: Path, name: str) -> File:
    url = hub.hf_hub_url(repository, name, revision=commit)
    facts = hub.get_hf_file_metadata(url, timeout=TIMEOUT)
    if not _HEX.fullmatch(etag := facts.etag or "") or facts.size is None:
        raise CommandError(f"{url} gives no digest or no size. Check HF_ENDPOINT.")
    token = hub.get_token()
    blob = folder / "blobs" / etag
    headers = {"authorization": f"Bearer {token}"} if token else {}
    download = Download(url, blob.with_name(etag + UNFINISHED), facts.size, headers=headers)
    return File(name, blob, replace(download, sha256=etag) if len(etag) == 64 else download)


def _named(repository: str, asked: str, choices: list[str]) -> str:
    if quant := quants.named(asked, choices):
        return quant
    hint = nearest(asked, choices) or "."
    raise CommandError(f"{repository} has no {quote(asked)}{hint} It has: {', '.join(choices)}.")


def _choose(repository: str, sizes: dict[str, int], budget: Memory) -> tuple[str, str]:
    on_gpus = sum(size for device, size in budget.items() if device != HOST)
    room = on_gpus or budget.get(HOST, 0)
    where = "GPU memory" if on_gpus else "RAM"
    limit = f"the budget of {format_size(room)} of {where}"
    best = quants.best(sizes, room, on_gpu=bool(on_gpus))
    own = [p.quant for p in pulled.read_all() if p.repository == repository and p.quant in sizes]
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
    raise CommandError(f"No file of {repository} fits {limit}. {fix}.")


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    token = "give your token in HF_TOKEN, or run `hf auth login`"
    token += ". The token that is set was not enough" * ("HF_TOKEN" in os.environ)
    try:
        yield
    except errors.GatedRepoError:
        page = f"{constants.ENDPOINT}/{repository}"
        raise CommandError(
            f"{repository} is gated. Accept its terms at {page}, and {token}."
        ) from None
    except errors.RepositoryNotFoundError:
        hint = f" Did you mean one of: {', '.join(like)}?" if (like := _similar(repository)) else ""
        raise CommandError(
            f"There is no repository {repository}.{hint} If it is private, {token}."
        ) from None
    except CommandError:
        raise
    except Exception as error:  # its releases differ in their HTTP library, and so in these
        cause = printable(str(error).strip().partition("\n")[0] or type(error).__name__)
        if isinstance(error, OSError) and error.filename:
            raise CommandError(
                f"Can't use {error.filename}: {error.strerror}. Check HF_HOME."
            ) from None
        cause = cause.rstrip(".")
        fix = "Check the network, and HF_ENDPOINT if you use a mirror"
        raise CommandError(
            f"{constants.ENDPOINT} did not give {repository}: {cause}. {fix}."
        ) from None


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
