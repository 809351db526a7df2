"""Which file holds a config's history. It blocks.

Each config has its own, so that swappers on one machine neither see nor erase each other's.
"""

import contextlib
import os
import re
from pathlib import Path

from swapper.service.usage.database import Database, HistoryError, Keeper, kept_since
from swapper.system import presence
from swapper.system.hashing import digest
from swapper.system.storage import state_home

_NAME = re.compile(r"[0-9a-f]{32}\.sqlite")


def path_for(config: str) -> Path:
    """`config` is a source's name."""
    return state_home() / "usage" / f"{digest(os.fsencode(config))}.sqlite"


def look_after_others(own: Keeper, now: float) -> None:
    """Take over the history of a config that has moved, and delete those that have run out."""
    path = path_for(own.config)
    for other in _newest_first(path.parent):
        if other == path:
            continue
        with contextlib.suppress(HistoryError, OSError):
            database = Database(other)
            keeper = database.keeper()
            if keeper is None:
                continue
            if _is_succeeded_by(keeper, own) and not os.path.lexists(path):
                database.move_to(path)
            elif other.stat().st_mtime < kept_since(keeper.keep, now):
                other.unlink()


def last_served_on(port: int) -> Keeper | None:
    """The swapper on this port whose history is the newest."""
    for path in _newest_first(state_home() / "usage"):
        with contextlib.suppress(HistoryError):
            keeper = Database(path).keeper()
            if keeper and keeper.port == port:
                return keeper
    return None


def _is_succeeded_by(earlier: Keeper, later: Keeper) -> bool:
    """Whether it had the same port, and its config is gone or was only a folder of models."""
    has_same_port = bool(later.port) and earlier.port == later.port
    return has_same_port and not presence.is_file(Path(earlier.config))


def _newest_first(folder: Path) -> list[Path]:
    try:
        files = [file for file in folder.iterdir() if _NAME.fullmatch(file.name)]
        return sorted(files, key=lambda file: -file.stat().st_mtime)
    except OSError:
        return []
