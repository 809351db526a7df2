"""Where swapper keeps things, how it writes them, and how it tells that a file has changed."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from swapper.system import links
from swapper.system.file_system import create_private, patiently, stamp

if sys.platform == "win32":
    from swapper.system.windows import homes as homes
else:
    from swapper.system.posix import homes as homes

NO_HOME = os.devnull  # stands for a missing home folder, as nothing can be made in it
RAM_FOLDER = "SWAPPER_RAM_DIR"  # a variable that names a folder to use in place of /dev/shm
_HUB_CACHES = {  # the first that is set counts
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    homes.HOME_VARIABLE: ".cache/huggingface/hub",
}


def _home(variable: str, default: Callable[[], Path]) -> Path:
    if given := os.environ.get(variable):
        return Path(given, "swapper")
    return default()


def cache_home() -> Path:
    return _home("XDG_CACHE_HOME", homes.cache)


def state_home() -> Path:
    return _home("XDG_STATE_HOME", homes.state)


def engines_home() -> Path:
    """The folder of the builds that `swapper engine install` has fetched."""
    return _home("XDG_DATA_HOME", homes.data) / "engine"


def engine_pointer() -> Path:
    return engines_home() / "current"


def engine_folder() -> Path:
    """The folder of the build that `swapper engine install` has fetched last."""
    return links.followed(engine_pointer())


def ram_folder(setting: str) -> Path:
    """Where the RAM tier lies, for this value of snapshots.memoryDir."""
    if Path(setting) == Path("/dev/shm"):
        setting = os.environ.get(RAM_FOLDER) or setting
    return Path(setting).expanduser().absolute()


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or homes.config())


def hub_cache(env: Mapping[str, str]) -> Path:
    """Where a program with these variables keeps what it has from Hugging Face."""
    found = (Path(env[name], rest) for name, rest in _HUB_CACHES.items() if env.get(name))
    return next(found, Path.home() / _HUB_CACHES[homes.HOME_VARIABLE])


def explain(error: OSError) -> str:
    """The cause and the fix, for a file that can't be used."""
    if not isinstance(error.filename, str | os.PathLike):
        return f"{error}."
    path = Path(error.filename).absolute()
    cause = f"Can't use {path}: {error.strerror}"
    if is_in_missing_home(path):
        return f"{cause}. This user has no home folder, so set HOME to a writable one."
    variables = {
        state_home(): "XDG_STATE_HOME",
        cache_home(): "XDG_CACHE_HOME",
        engines_home().parent: "XDG_DATA_HOME",
        hub_cache(os.environ): "HF_HOME",
        config_home(): "XDG_CONFIG_HOME",
    }
    fix = f"Correct {nearest_visible(path)}"
    for folder, variable in variables.items():
        if path.is_relative_to(folder.absolute()):
            return f"{cause}. {fix}, or set {variable} to another folder."
    return f"{cause}. {fix}."


def is_in_missing_home(path: Path) -> bool:
    return os.environ.get("HOME") == NO_HOME and path.is_relative_to(NO_HOME)


def nearest_visible(path: Path) -> Path:
    """The path itself, or the nearest folder above it, that can be seen to exist."""
    places = (path, *path.absolute().parents)
    return next(filter(os.path.lexists, places), places[-1])  # a drive may be missing


def new_snapshot_path(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}.kv"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, and only this user can read either."""
    part = path.with_suffix(".part")
    try:
        with create_private(part) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: part.replace(path))
    except OSError:
        part.unlink(missing_ok=True)
        raise


def stamps(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    """For each file its size, its times of writing and of change, and its number."""
    found: list[tuple[int, ...]] = []
    for path in paths:
        try:
            found.append(stamp(path))
        except OSError:
            found.append(())
    return found
