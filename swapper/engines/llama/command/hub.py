"""The files that llama-server fetches for `-hf`, in the cache where it keeps them. It blocks."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system import presence
from swapper.system.storage import hub_cache

UNFINISHED = ".downloadInProgress"
DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_COMPANION = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-|-0*([2-9]|[1-9]\d+)-of-\d{5}")


def cache_folder(env: Mapping[str, str]) -> Path:
    return Path(env["LLAMA_CACHE"]) if env.get("LLAMA_CACHE") else hub_cache(env)


def with_files(command: Flags) -> Flags:
    """The command as if it named the files that are on disk already."""
    words: list[str] = []
    if model := _model(command, flags.HUB_REPO, command.value(flags.HUB_FILE)):
        words += [flags.MODEL.names[0], str(model)]
        wants_one = command.may_have_projector and not command.value(flags.PROJECTOR)
        if wants_one and (projector := _projector(_files(command, flags.HUB_REPO), model)):
            words += [flags.PROJECTOR.names[0], str(projector)]
    if draft := _model(command, flags.DRAFT_HUB_REPO, None):
        words += [flags.DRAFT_MODEL.names[0], str(draft)]
    return replace(command, words=(*command.words, *words))


def unfinished_files(command: Flags) -> Iterable[Path]:
    for flag in (flags.HUB_REPO, flags.DRAFT_HUB_REPO):
        if folder := _folder(command, flag):
            with contextlib.suppress(OSError):  # llama-server will say that it can't be read
                yield from folder.glob(f"blobs/*{UNFINISHED}")


def _folder(command: Flags, flag: flags.Flag) -> Path | None:
    repository = (command.value(flag) or "").partition(":")[0].replace("/", "--")
    return cache_folder(command.env) / f"models--{repository}" if repository else None


def _files(command: Flags, flag: flags.Flag) -> list[Path]:
    """The GGUF files of the revision that was fetched last."""
    if (folder := _folder(command, flag)) is None:
        return []
    try:
        commit = (folder / "refs/main").read_text(encoding="ascii").strip()
        return sorted(filter(presence.exists, (folder / "snapshots" / commit).rglob("*.gguf")))
    except (OSError, ValueError):
        return []


def _model(command: Flags, flag: flags.Flag, file: str | None) -> Path | None:
    files = _files(command, flag)
    if file:
        return next((path for path in files if path.as_posix().endswith(f"/{file}")), None)
    models = [path for path in files if not _COMPANION.search(path.name)]
    asked = (command.value(flag) or "").partition(":")[2]
    for quant in (asked,) if asked else DEFAULT_QUANTS:
        pattern = re.compile(rf"[-./]{re.escape(quant)}[.-]", re.IGNORECASE)
        if found := [path for path in models if pattern.search(f"/{path.name}")]:
            return found[0]
    return models[0] if models and not asked else None


def _projector(files: list[Path], model: Path) -> Path | None:
    """The projector nearest to the model. Of several, the largest, so that an estimate is high."""
    found = (path for path in files if "mmproj" in path.name)
    return max(found, key=lambda p: (len(commonpath([p, model])), p.stat().st_size), default=None)
