"""Finding the usable GGUF files in a place."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from swapper.config.sections import Discovered, PromptDefaults
from swapper.engines.llama import gguf
from swapper.engines.llama.gguf import GgufFile, read_model

_DOWNLOADING = re.compile(r"\.(part(ial)?|incomplete|(cr)?download|downloadInProgress)")


@dataclass
class Scan:
    models: list[GgufFile] = field(default_factory=list)
    projectors: list[GgufFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was skipped


@dataclass(frozen=True)
class Found:
    model: GgufFile
    projector: GgufFile | None = None
    names: tuple[str, ...] = ()  # that its store gives it: its id, and then aliases
    settings: Discovered = Discovered()  # likewise, and the user's win
    prompt_defaults: PromptDefaults = PromptDefaults()


def scan(place: Path) -> Scan:
    """Of everything under a folder. Of a file, the scan is of those beside it."""
    is_folder = place.is_dir()
    folder, result, seen = place if is_folder else place.parent, Scan(), set()
    for path in _files(folder) if is_folder else [place, *sorted(folder.glob("*.gguf"))]:
        if ".gguf" not in path.name.lower() or path.name.startswith("._"):  # macOS's side files
            continue
        if path != (first := gguf.shards(path)[0]) and first.exists():
            continue
        try:
            found = read_file(path)
        except ValueError as reason:
            if is_folder:
                result.notes.append(f"Skipped {path.relative_to(folder)}: {reason}.")
            continue
        if found and path.resolve() not in seen:
            seen.add(path.resolve())
            is_projector = found.header.architecture == "clip"
            (result.projectors if is_projector else result.models).append(found)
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


def _files(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        if (real := here.resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if here.name == "snapshots" and here.parent.name.startswith("models--"):
            yield from newest_revisions(here)
            folders.clear()
        yield from (here / name for name in sorted(names))


def newest_revisions(snapshots: Path) -> list[Path]:
    """Hugging Face's cache keeps a folder for each revision, with only the files fetched at it."""
    revisions = sorted(snapshots.iterdir(), key=lambda path: path.lstat().st_mtime)
    files = {path.relative_to(r): path for r in revisions for path in sorted(r.rglob("*.gguf"))}
    return list(files.values())


def read_file(path: Path) -> GgufFile | None:
    """Raises ValueError with the reason to skip it."""
    if _DOWNLOADING.fullmatch(path.suffix) or path.with_name(path.name + ".aria2").exists():
        raise ValueError("it is still being downloaded")
    if path.suffix.lower() != ".gguf":
        return None
    if "${" in str(path) or not str(path).isprintable():
        raise ValueError("its path can't be written in a command; rename it")
    if not all(part.is_file() for part in gguf.shards(path)):
        raise ValueError("it is not all there")
    return read_gguf(path)


def read_gguf(path: Path) -> GgufFile:
    """Whatever its name is. Raises ValueError with the reason to skip it."""
    try:
        header = read_model(path)
    except OSError as error:
        raise ValueError(error.strerror) from None
    kind = header.metadata.get("general.type")
    if kind == "adapter":
        raise ValueError("it is a LoRA adapter, which a model's command must load")
    if header.architecture == "controlvector":
        raise ValueError("it is a control vector")
    if not header.complete:
        raise ValueError("it is cut short, perhaps still being downloaded")
    if header.architecture != "clip" and not (header.tensors and header.number("block_count")):
        raise ValueError("it is not a language model")
    return GgufFile(path, header)
