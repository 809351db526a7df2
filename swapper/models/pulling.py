"""Fetching a model from Hugging Face into its cache. It blocks, and raises CommandError.

huggingface_hub knows the addresses, the token and the files. Its own download starts afresh after
an interruption, so the bytes are fetched here, into files that llama.cpp's -hf would resume too.
"""

import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import filelock
import huggingface_hub as hub
from huggingface_hub import constants, errors

from swapper.config.decoding import nearest
from swapper.config.units import format_size
from swapper.engines.llama.hub import UNFINISHED
from swapper.errors import CommandError, printable, quote
from swapper.models import pulled, quants
from swapper.models.pulled import Pulled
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

    def run(self, on_progress: Callable[[File, int], None]) -> None:
        try:
            self._run(on_progress)
        except filelock.Timeout:
            raise CommandError(
                f"{self.record.name} is being fetched already. Wait for that."
            ) from None
        except OSError as error:
            cause = f"Can't write in {self.record.folder}: {error.strerror}"
            raise CommandError(f"{cause}. What was fetched is kept for the next try.") from None

    def _run(self, on_progress: Callable[[File, int], None]) -> None:
        record, folder = self.record, Path(self.record.folder)
        known = [other for other in pulled.read_all() if other.folder == record.folder]
        earlier = [blob for other in known if other.quant == record.quant for blob in other.blobs]
        owned = {blob for other in known for blob in other.blobs}
        ours = [f.blob.name for f in self.files if not f.blob.exists() or f.blob.name in owned]
        record.blobs = [*dict.fromkeys([*earlier, *ours])]
        record.store()
        for file in self.files:
            file.blob.parent.mkdir(parents=True, exist_ok=True)
            lock = folder.parent / ".locks" / folder.name / f"{file.blob.name}.lock"
            with filelock.FileLock(lock, blocking=False):
                if not file.blob.exists():
                    file.download.run(partial(on_progress, file))
                    file.download.part.replace(file.blob)
            on_progress(file, file.download.size)
        for file in self.files:  # only now, so that no server finds the model without its projector
            link = folder / "snapshots" / self.commit / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(file.blob, link.parent))
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs/main").write_text(self.commit)
        record.delete_blobs([blob for blob in earlier if blob not in ours])
        record.blobs = ours
        record.store()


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
            quant, reason = _named(repository, asked, list(choices)), ""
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
    blob, headers = folder / "blobs" / etag, {"authorization": f"Bearer {token}"} if token else {}
    download = Download(url, blob.with_name(etag + UNFINISHED), facts.size, headers=headers)
    return File(name, blob, replace(download, sha256=etag) if len(etag) == 64 else download)


def _named(repository: str, asked: str, choices: list[str]) -> str:
    if quant := quants.named(asked, choices):
        return quant
    hint = nearest(asked, choices) or "."
    raise CommandError(f"{repository} has no {quote(asked)}{hint} It has: {', '.join(choices)}.")


def _choose(repository: str, sizes: dict[str, int], budget: Memory) -> tuple[str, str]:
    on_gpus = sum(size for device, size in budget.items() if device != HOST)
    room, where = on_gpus or budget.get(HOST, 0), "GPU memory" if on_gpus else "RAM"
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
        cause, fix = cause.rstrip("."), "Check the network, and HF_ENDPOINT if you use a mirror"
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
