"""The SQLite file of one config's history. Everything here blocks, and raises HistoryError.

A connection lasts for one call, so the file may be read, copied or deleted at any time.
"""

import contextlib
import os
import secrets
import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from swapper.config.units import MIB
from swapper.service.usage import tables
from swapper.service.usage.figures import Entry, Grouping, Saved, UsageRow
from swapper.service.usage.speeds import Timings
from swapper.system.file_system import make_private_folder
from swapper.telemetry.status import Stages

MOST_BYTES = 256 * MIB
LOCK_PATIENCE = 1.0  # seconds
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class HistoryError(Exception):
    """Its text completes a sentence that begins with the file's path."""


class Damaged(HistoryError):
    pass


class Keeper(NamedTuple):
    """The swapper that has last written a history."""

    config: str  # its name
    port: int
    keep: float  # seconds, or 0 for ever


def kept_since(keep: float, now: float) -> float:
    """The Unix time of the oldest figures that a history keeps."""
    return now - keep if keep else 0


class Key(NamedTuple):
    """An API key that has rows."""

    digest: str
    id: str  # random, so it says nothing of the key
    name: str | None  # at its last request


class Database:
    def __init__(self, path: Path, most_bytes: int = MOST_BYTES) -> None:
        self.path = path
        self._most_bytes = most_bytes

    # Writing

    def add(
        self, entries: Sequence[Entry], timings: Mapping[str, Timings], keeper: Keeper, now: float
    ) -> None:
        """Add all of these or nothing, and erase what is too old or too much."""
        if not (entries or self.exists()):
            return
        with self._connected(create=True) as connection:
            names = {entry.owner: entry.key_name for entry in entries}
            numbers = {owner: _note_key(connection, owner, name) for owner, name in names.items()}
            tables.add_requests(connection, ((numbers[e.owner], e.figures) for e in entries))
            speeds = ((model, now, *sums) for model, sums in timings.items())
            connection.executemany("REPLACE INTO speeds VALUES (?, ?, ?, ?, ?, ?)", speeds)
            connection.execute("DELETE FROM keeper")
            connection.execute("INSERT INTO keeper VALUES (?, ?, ?)", _as_stored(keeper))
            self._trim(connection, kept_since(keeper.keep, now))

    def _trim(self, connection: sqlite3.Connection, since: float) -> None:
        connection.execute("DELETE FROM speeds WHERE at < ?", [since])
        tables.erase_before(connection, since)
        while _bytes_in_use(connection) > self._most_bytes:
            if not tables.erase_oldest(connection):
                break

    def erase(self, digests: Collection[str]) -> int:
        """Erase these keys with all their rows. Returns how many requests those were."""
        with self._connected() as connection:
            return sum(tables.erase_key(connection, digest) for digest in digests)

    def set_aside(self) -> Path:
        """Give a damaged file another name, under which nothing deletes it."""
        moment = time.strftime("%Y%m%d-%H%M%S")
        aside = self.path.with_name(f"{self.path.name}.damaged-{moment}-{secrets.token_hex(2)}")
        with _explained():
            self.move_to(aside)
        return aside

    def move_to(self, path: Path) -> None:
        """Its journal goes along, as it may be needed to undo half a write. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            Path(f"{self.path}-journal").rename(f"{path}-journal")
        self.path.rename(path)

    # Reading

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def damaged_copies(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.path.name}.damaged-*"))

    def keeper(self) -> Keeper | None:
        with self._connected() as connection:
            row = connection.execute("SELECT config, port, keep FROM keeper").fetchone()
        return Keeper(os.fsdecode(row["config"]), row["port"], row["keep"]) if row else None

    def keys(self) -> list[Key]:
        with self._connected() as connection:
            return [Key(*row) for row in connection.execute("SELECT digest, id, name FROM keys")]

    def timings(self) -> dict[str, Timings]:
        with self._connected() as connection:
            rows = connection.execute(f"SELECT model, {', '.join(Timings._fields)} FROM speeds")
            return {model: Timings(*sums) for model, *sums in rows}

    def sums(
        self, by: Grouping, since: float, owner: str | None, names: Mapping[str, str]
    ) -> list[UsageRow]:
        """Of one key's requests, or for None of all. `names` has today's, by the keys' digests."""
        with self._connected() as connection:
            rows = tables.sums(connection, by, since, owner)
            keys = {key["number"]: key for key in connection.execute("SELECT * FROM keys")}
        if by == "day":
            return [replace(_sums_in(row), day=row["label"]) for row in rows]
        found = []
        for row in rows:
            if by == "model":
                found.append(replace(_sums_in(row), model=row["label"]))
            elif key := keys.get(row["label"]):
                name = names.get(key["digest"], key["name"]) or None
                found.append(replace(_sums_in(row), key=name, key_id=key["id"]))
        return sorted(found, key=lambda row: -row.tokens)

    # Connecting

    @contextlib.contextmanager
    def _connected(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """One transaction. A file that isn't there reads as an empty history."""
        with _explained():
            if create and not self.exists():
                make_private_folder(self.path.parent)
                self.path.touch(mode=0o600)
            place = f"{self.path.absolute().as_uri()}?mode=rw" if self.exists() else ":memory:"
            connection = sqlite3.connect(place, timeout=LOCK_PATIENCE, uri=True)
            with contextlib.closing(connection):
                connection.row_factory = sqlite3.Row
                _prepare(connection)
                with connection:
                    yield connection


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HistoryError(f"can't be used ({error.strerror})") from None
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
            raise Damaged(f"is damaged ({error})") from None
        raise HistoryError(f"can't be used ({error})") from None


def _prepare(connection: sqlite3.Connection) -> None:
    """Make an empty file a history, and refuse one that this version must not change."""
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("PRAGMA temp_store = MEMORY")
    if not _pragma(connection, "schema_version"):
        connection.executescript(tables.SCHEMA)
    if _pragma(connection, "application_id") != tables.APPLICATION:
        raise Damaged("is not one of swapper's")
    if _pragma(connection, "user_version") != tables.VERSION:
        raise HistoryError("was written by a later version of swapper")


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _bytes_in_use(connection: sqlite3.Connection) -> int:
    pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
    return pages * _pragma(connection, "page_size")


def _note_key(connection: sqlite3.Connection, digest: str, name: str | None) -> int:
    """Returns the number by which its rows refer to it."""
    connection.execute(
        """
        INSERT INTO keys (digest, id, name) VALUES (?, ?, ?)
        ON CONFLICT (digest) DO UPDATE SET name = excluded.name
        """,
        [digest, secrets.token_hex(4) if digest else "", name],
    )
    return int(
        connection.execute("SELECT number FROM keys WHERE digest = ?", [digest]).fetchone()[0]
    )


def _as_stored(keeper: Keeper) -> tuple[bytes, int, float]:
    """A path need not be valid text."""
    return os.fsencode(keeper.config), keeper.port, keeper.keep


def _sums_in(row: sqlite3.Row) -> UsageRow:
    stages = {stage: row[stage] / 1000 for stage in Stages.__struct_fields__}
    return UsageRow(
        requests=row["requests"],
        errors=row["has_failed"],
        tokens_reused=row["tokens_reused"],
        tokens_evaluated=row["tokens_evaluated"],
        tokens_generated=row["tokens_generated"],
        seconds_saved=(row["saved_by_cache"] + row["saved_by_evaluating_ahead"]) / 1000,
        saved=Saved(
            cache=row["saved_by_cache"] / 1000,
            evaluated_ahead=row["saved_by_evaluating_ahead"] / 1000,
            loaded_ahead=row["saved_by_loading_ahead"] / 1000,
        ),
        seconds=Stages(**stages),
    )
