"""Where swapper keeps things, and how it writes them."""

import os
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swapper"


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "swapper"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, and only this user can read either."""
    part = path.with_suffix(".part")
    try:
        with open(part, "wb", opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError:
        part.unlink(missing_ok=True)
        raise
