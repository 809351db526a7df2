"""Finding the usable GGUF files in a place."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from swapper.config.sections import Discovered, PromptDefaults
from swapper.engines.llama import gguf
from swapper.engines.llama.gguf import GgufFile, Header
from swapper.models import revisions, walking
from swapper.models.kinds import Kind, kind_of
from swapper.models.passed_over import why_passed_over

_SERVED = (Kind.MODEL, Kind.PROJECTOR)
_DOWNLOADING = re.compile(r"\.(part(ial)?|incomplete|(cr)?download|downloadInProgress)")


@dataclass
class Scan:
    models: list[GgufFile] = field(default_factory=list)
    projectors: list[GgufFile] = field(default_factory=list)
    heads: list[GgufFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was skipped


@dataclass(frozen=True)
class Found:
    model: GgufFile
    projector: GgufFile | None = None
    names: tuple[str, ...] = ()  # that its store gives it: its id, and then aliases
    settings: Discovered = Discovered()  # likewise, and the user's win
    prompt_defaults: PromptDefaults = PromptDefaults()
    owner: str = ""  # what its names belong to; see `Claim`
    revision: str = ""  # that was chosen for it in Hugging Face's cache
    is_pulled: bool = False
    is_second_link: bool = False  # to another's weights, with other companions
    draft: Path | None = None
    heads: tuple[Path, ...] = ()  # the draft heads in its repository, which its settings may want


def scan(place: Path, served: revisions.Served) -> Scan:
    """Of everything under a folder. Of a file, the scan is of those beside it."""
    result = Scan()
    is_folder = walking.is_folder(place)
    if is_folder:
        paths = list(_files(place, served, result.notes))
    else:
        paths = [place, *(p for p in walking.children(place.parent, []) if p.suffix == ".gguf")]
    seen = set()
    for path in dict.fromkeys(paths):
        if ".gguf" not in path.name.lower() or path.name.startswith("._"):  # macOS's side files
            continue
        if path != (first := gguf.shards(path)[0]) and walking.exists(first):
            continue
        try:
            found = read_file(path, (*_SERVED, Kind.DRAFT_HEAD))
        except ValueError as reason:
            if is_folder:
                result.notes.append(f"Skipped {path.relative_to(place)}: {reason}.")
            continue
        if found and found.header.architecture == "clip":
            result.projectors.append(found)  # several revisions may each have a link to it
        elif found and kind_of(found.header) is Kind.DRAFT_HEAD:
            result.heads.append(found)
        elif found and walking.real(path) not in seen:
            seen.add(walking.real(path))
            result.models.append(found)
    return result


def why_no_model(path: Path) -> str:
    """Of a file that was named by itself."""
    try:
        found = read_file(gguf.shards(path)[0])
    except ValueError as reason:
        return str(reason)
    if found and found.header.architecture == "clip":
        return "it is a projector. Name the model beside it, which will use it"
    return "" if found else "its name does not end in .gguf"


def _files(folder: Path, served: revisions.Served, notes: list[str]) -> Iterator[Path]:
    for here, folders, names in walking.walk(folder, notes):
        if here.name == "snapshots" and revisions.is_repository(here.parent):
            yield from revisions.chosen_files(here.parent, served, notes)
            folders.clear()
        yield from (here / name for name in names)


def read_file(path: Path, kinds: Collection[Kind] = _SERVED) -> GgufFile | None:
    """A file of one of these kinds. Raises ValueError with the reason to skip it."""
    if _DOWNLOADING.fullmatch(path.suffix) or walking.exists(Path(f"{path}.aria2")):
        raise ValueError("it is still being downloaded")
    if path.suffix.lower() != ".gguf":
        if reason := why_passed_over(path.name):
            raise ValueError(reason)
        return None
    check_name(str(path))
    for part in gguf.shards(path):
        if walking.is_gone(part) or (walking.exists(part) and not walking.is_file(part)):
            raise ValueError("it is not all there")
    return read_gguf(path, kinds)


def read_gguf(path: Path, kinds: Collection[Kind] = _SERVED) -> GgufFile:
    """Whatever its name is. Raises ValueError with the reason to skip it."""
    return GgufFile(path, read_parts(gguf.shards(path), kinds))


def check_name(path: str) -> None:
    """Raises ValueError with the reason to skip a file that has this path."""
    if "${" in path or not path.isprintable():
        raise ValueError("its path can't be written in a command; rename it")


def read_parts(paths: list[Path], kinds: Collection[Kind]) -> Header:
    """The header of a model in these files. Raises ValueError with the reason to skip it."""
    try:
        header = gguf.read_parts(paths)
    except OSError as error:
        raise ValueError(error.strerror) from None
    kind = kind_of(header)
    if kind not in kinds:
        raise ValueError(f"it is {kind.value}")
    if not header.complete:
        raise ValueError("it is cut short, perhaps still being downloaded")
    return header
