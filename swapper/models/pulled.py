"""What `swapper pull` has put in Hugging Face's cache, which is all that swapper may delete there.

Each model has a file in the state folder. Everything here blocks.
"""

import os
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote

import msgspec

from swapper.errors import CommandError, quote
from swapper.models import quants, walking
from swapper.system.hashing import digest
from swapper.system.storage import hub_cache, state_home, write_atomically

VERSION = 1
_HUB_PREFIX = re.compile(r"^(hf://|(https?://)?(www\.)?(hf|huggingface)\.co/)", re.IGNORECASE)
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:(?:blob|resolve)/main/(.+\.gguf)|tree/main/?(.*))")
_FILE = re.compile(r"([^/]+/[^/:]+)/(?!blob/|resolve/)(.+\.gguf)")  # as hf:// names one


class Pulled(msgspec.Struct, omit_defaults=True):
    repository: str
    quant: str
    folder: str  # the repository's, in the cache
    blobs: list[str] = []  # those that swapper has fetched, or has begun to
    version: int = msgspec.field(default_factory=lambda: VERSION)  # so that it is never omitted
    commit: str = ""  # of the last pull that was finished
    files: list[str] = []  # their names in that revision
    # The blobs and links that swapper has made, by their paths in `folder`. A file that no longer
    # has the time of writing given here is another program's.
    made: dict[str, int] | None = None
    asked_as: list[str] = []  # the other names that it was pulled by, and so answers to

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.quant}"

    @property
    def spellings(self) -> tuple[str, ...]:
        return quants.spellings(self.name)

    @property
    def path(self) -> Path:
        return folder() / f"{digest(self.name.lower())}.json"

    def store(self) -> None:
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, msgspec.json.encode(self))


def folder() -> Path:
    return state_home() / "pulled"


def cache() -> Path:
    """Hugging Face's. Its library expands ~ and variables, which a service's settings may hold."""
    return Path(os.path.expandvars(os.path.expanduser(hub_cache(os.environ)))).absolute()  # noqa: PTH111


def read_all(notes: list[str] | None = None) -> list[Pulled]:
    """`notes` gets one for each record that can't be read."""
    notes = [] if notes is None else notes
    found = []
    for path in walking.children(folder(), notes):
        try:
            if path.suffix == ".json":
                found.append(msgspec.json.decode(path.read_bytes(), type=Pulled))
        except OSError as error:
            notes.append(f"Skipped {path}: it can't be read ({error.strerror}).")
        except ValueError:
            notes.append(f"Skipped {path}: it is damaged. Pull that model again.")
    return [pulled for pulled in found if pulled.version == VERSION]


def split_name(name: str) -> tuple[str, str]:
    """The repository and the quantisation, also from a link or from Ollama's hf.co/ form."""
    rest, is_link = _HUB_PREFIX.subn("", name.strip())
    if is_link:
        path, _, query = rest.partition("#")[0].partition("?")
        rest = unquote(path)
        if shown := parse_qs(query).get("show_file_info"):  # a click on a quantisation leads there
            return "/".join(rest.split("/")[:2]), shown[0]
        if page := _PAGE.fullmatch(rest):  # of a file, or of a quantisation's folder
            return page[1], page[2] or page[3].rstrip("/")
        if file := _FILE.fullmatch(rest):
            return file[1], file[2]
    repository, _, quant = rest.partition(":")
    return repository.rstrip("/"), "" if quant.lower() == "latest" else quant


def find(name: str) -> Pulled | None:
    """Raises CommandError if the name fits several."""
    repository, quant = split_name(name)
    records = read_all()
    own = {p.quant: p for p in records if p.repository.lower() == repository.lower()}
    asked = ":".join(filter(None, (repository, quant)))
    pulled_so = next((record for record in records if asked in record.asked_as), None)
    if quant or not own:
        return own.get(quants.named(quant, own) or "", pulled_so)
    if len(own) > 1:
        names = ", ".join(pulled.name for pulled in own.values())
        raise CommandError(f"{quote(name)} could be any of {names}. Name one.")
    return next(iter(own.values()), None)


def not_pulled(name: str) -> str:
    unread: list[str] = []
    read_all(unread)
    if unread:
        return f"swapper has no record that it has pulled {quote(name)}. {unread[0]}"
    fix = (
        "Use the program that fetched it, such as `hf cache rm`, or `ollama rm` with Ollama running"
    )
    return f"swapper deletes only what it has pulled, and it has not pulled {quote(name)}. {fix}."
