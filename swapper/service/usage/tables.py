"""The history's format, and the statements that keep its tables in step.

`requests` has a row for each request. `hours` has their sums by hour, day, model and key, which
spares a query most of the rows. Only this module changes either.
"""

import math
import sqlite3
from collections.abc import Iterable

from swapper.service.usage.figures import Figures, Grouping

VERSION = 1
APPLICATION = int.from_bytes(b"swpr")  # tells swapper's file from any other program's
HOUR = 3600
_SUMMED = (
    *("has_failed", "tokens_reused", "tokens_evaluated", "tokens_generated"),
    *("queue", "load", "restore", "prompt", "generation", "total"),
    *("saved_by_cache", "saved_by_evaluating_ahead", "saved_by_loading_ahead"),
)


def _each_summed(form: str) -> str:
    return ", ".join(form.format(column) for column in _SUMMED)


SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
CREATE TABLE IF NOT EXISTS keeper (config BLOB NOT NULL, port INTEGER NOT NULL, keep REAL NOT NULL);
CREATE TABLE IF NOT EXISTS keys (
    number INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE, id TEXT NOT NULL, name TEXT
);
CREATE TABLE IF NOT EXISTS requests (
    key INTEGER NOT NULL REFERENCES keys, at REAL NOT NULL, day TEXT NOT NULL, model TEXT NOT NULL,
    route TEXT NOT NULL, status INTEGER NOT NULL, error TEXT, cache TEXT,
    {_each_summed("{} INTEGER NOT NULL")}
);
CREATE INDEX IF NOT EXISTS requests_by_time ON requests (at);
CREATE TABLE IF NOT EXISTS hours (
    hour INTEGER, day TEXT, model TEXT, key INTEGER REFERENCES keys, requests INTEGER NOT NULL,
    {_each_summed("{} INTEGER NOT NULL")},
    PRIMARY KEY (hour, day, model, key)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS speeds (
    model TEXT PRIMARY KEY, at REAL NOT NULL,
    prompt_tokens REAL, prompt_seconds REAL, reply_tokens REAL, reply_seconds REAL
);
COMMIT;
"""


def add_requests(connection: sqlite3.Connection, requests: Iterable[tuple[int, Figures]]) -> None:
    """Each comes with its key's number."""
    (last,) = connection.execute("SELECT coalesce(max(rowid), 0) FROM requests").fetchone()
    columns = ("key", *Figures._fields)
    connection.executemany(
        f"INSERT INTO requests ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
        ((key, *figures) for key, figures in requests),
    )
    _add_to_hours(connection, 1, "rowid > ?", last)


def erase_before(connection: sqlite3.Connection, time: float) -> int:
    """Erase the requests before a Unix time, and keys with no other. Returns the former's count."""
    _add_to_hours(connection, -1, "at < ?", time)
    erased = connection.execute("DELETE FROM requests WHERE at < ?", [time]).rowcount
    emptied = connection.execute(
        "DELETE FROM hours WHERE hour <= ? AND NOT requests", [time / HOUR]
    )
    if emptied.rowcount:
        connection.execute("DELETE FROM keys WHERE number NOT IN (SELECT key FROM hours)")
    return erased


def erase_oldest(connection: sqlite3.Connection) -> int:
    """Erase a fiftieth of the requests. Returns how many those were."""
    last = connection.execute(
        "SELECT at FROM requests ORDER BY at LIMIT 1 OFFSET (SELECT count(*) / 50 FROM requests)"
    ).fetchone()
    return erase_before(connection, math.nextafter(last["at"], math.inf)) if last else 0


def erase_key(connection: sqlite3.Connection, digest: str) -> int:
    """Erase a key with all that belongs to it. Returns how many requests it had."""
    is_its = "key = (SELECT number FROM keys WHERE digest = ?)"
    erased = connection.execute(f"DELETE FROM requests WHERE {is_its}", [digest]).rowcount
    connection.execute(f"DELETE FROM hours WHERE {is_its}", [digest])
    connection.execute("DELETE FROM keys WHERE digest = ?", [digest])
    return erased


def _add_to_hours(connection: sqlite3.Connection, sign: int, which: str, value: float) -> None:
    """Add or subtract the requests that meet a condition with one placeholder, for `value`."""
    connection.execute(
        f"""
        INSERT INTO hours
        SELECT CAST(at / {HOUR} AS INTEGER), day, model, key, {sign} * count(*),
            {_each_summed(f"{sign} * sum({{}})")}
        FROM requests WHERE {which} GROUP BY 1, 2, 3, 4
        ON CONFLICT (hour, day, model, key) DO UPDATE
        SET requests = requests + excluded.requests, {_each_summed("{0} = {0} + excluded.{0}")}
        """,
        [value],
    )


def sums(
    connection: sqlite3.Connection, by: Grouping, since: float, digest: str | None
) -> list[sqlite3.Row]:
    """The sums of one key, or for None of all, under a `label` and the summed columns' names."""
    first_whole_hour = math.ceil(since / HOUR)
    return connection.execute(
        f"""
        SELECT {by} AS label, sum(requests) AS requests, {_each_summed("sum({0}) AS {0}")}
        FROM (
            SELECT day, model, key, requests, {_each_summed("{}")} FROM hours WHERE hour >= :hour
            UNION ALL
            SELECT day, model, key, 1, {_each_summed("{}")} FROM requests
            WHERE at >= :since AND at < :hour * {HOUR}
        )
        WHERE :digest IS NULL OR key = (SELECT number FROM keys WHERE digest = :digest)
        GROUP BY label ORDER BY label
        """,
        {"since": since, "hour": first_whole_hour, "digest": digest},
    ).fetchall()
