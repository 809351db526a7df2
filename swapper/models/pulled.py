"""What `swapper pull` has put in Hugging Face's cache, which is all that swapper may delete there.

Each model has a file in the state folder. Everything here blocks.
"""

import contextlib
import re
import shutil
from pathlib import Path

import msgspec

from swapper.engines.llama.hub import UNFINISHED
from swapper.errors import CommandError, quote
from swapper.models import quants
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically

VERSION = 1
_HUB_PREFIX = re.compile(r"^(https?://)?(hf\.co|huggingface\.co)/", re.IGNORECASE)


class Pulled(msgspec.Struct):
    repository: str
    quant: str
    folder: str  # the repository's, in the cache
    blobs: list[str] = []  # those that swapper has fetched, or has begun to
    version: int = VERSION

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.quant}"

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._files(self.blobs))

    def _files(self, blobs: list[str]) -> list[Path]:
        paths = (
            Path(self.folder, "blobs", blob + end) for blob in blobs for end in ("", UNFINISHED)
        )
        return [path for path in paths if path.is_file()]

    def store(self) -> None:
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(self._record, msgspec.json.encode(self))

    @property
    def _record(self) -> Path:
        return folder() / f"{digest(self.name.lower())}.json"

    def delete_blobs(self, blobs: list[str]) -> None:
        """With the links to them. A projector stays for any other model of the repository."""
        snapshots = Path(self.folder, "snapshots")
        links = {path: path.resolve().name for path in snapshots.rglob("*") if path.is_symlink()}
        others = [str(path) for path, blob in links.items() if blob not in self.blobs]
        shared = {b for p, b in links.items() if "mmproj" in p.name and quants.by_quant(others)}
        doomed = [blob for blob in blobs if blob not in shared]
        for path in (
            *(path for path, blob in links.items() if blob in doomed),
            *self._files(doomed),
        ):
            path.unlink(missing_ok=True)
        for path in sorted(snapshots.rglob("*"), reverse=True):
            with contextlib.suppress(OSError):  # it is not an empty folder
                path.rmdir()

    def remove(self) -> None:
        """Raises CommandError."""
        place = Path(self.folder)
        if not self.blobs:  # another program had fetched them all
            raise CommandError(not_pulled(self.name))
        try:
            self.delete_blobs(self.blobs)
            left = (path for path in place.rglob("*") if not path.is_dir())
            if place.exists() and all(path == place / "refs/main" for path in left):
                shutil.rmtree(place)
            self._record.unlink(missing_ok=True)
        except OSError as error:
            raise CommandError(f"Can't delete {error.filename}: {error.strerror}.") from None


def folder() -> Path:
    return state_home() / "pulled"


def read_all() -> list[Pulled]:
    found = []
    for path in sorted(folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            found.append(msgspec.json.decode(path.read_bytes(), type=Pulled))
    return [pulled for pulled in found if pulled.version == VERSION]


def split_name(name: str) -> tuple[str, str]:
    """The repository and the quantisation, also from a link or from Ollama's hf.co/ form."""
    repository, _, quant = _HUB_PREFIX.sub("", name.strip()).partition(":")
    return repository.rstrip("/"), "" if quant.lower() == "latest" else quant


def find(name: str) -> Pulled | None:
    """Raises CommandError if the name fits several."""
    repository, quant = split_name(name)
    own = {p.quant: p for p in read_all() if p.repository.lower() == repository.lower()}
    if quant:
        return own.get(quants.named(quant, own) or "")
    if len(own) > 1:
        names = ", ".join(pulled.name for pulled in own.values())
        raise CommandError(f"{quote(name)} could be any of {names}. Name one.")
    return next(iter(own.values()), None)


def not_pulled(name: str) -> str:
    fix = (
        "Use the program that fetched it, such as `hf cache rm`, or `ollama rm` with Ollama running"
    )
    return f"swapper deletes only what it has pulled, and it has not pulled {quote(name)}. {fix}."
