"""The usage history's file: its sums, its limits, its format and its place."""

import os
import sqlite3
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swapper.service.usage import places
from swapper.service.usage.database import Damaged, Database, HistoryError, Keeper
from swapper.service.usage.figures import Entry, Figures
from swapper.service.usage.speeds import Timings

DAY = 86400
NOW = 20_000 * DAY
FOR_EVER = Keeper("/a.yaml", 8080, 0)


def entry(at, owner="ann", model="a", tokens=1):
    numbers = dict.fromkeys(Figures._fields[8:], 0) | {"tokens_generated": tokens}
    day = str(int(at + 1800) // DAY)  # a zone whose days begin in the middle of an hour
    return Entry(owner, owner, Figures(at, day, model, "/v1", 200, None, False, None, **numbers))


def generated(database, by, since=0, owner=None):
    rows = database.sums(by, since, owner, {})
    return {getattr(row, by): (row.requests, row.tokens_generated) for row in rows}


TIMES = st.integers(-12, 12).map(lambda step: NOW + step * 900)
ENTRIES = st.builds(
    entry, TIMES, st.sampled_from(["ann", "bo"]), st.sampled_from("ab"), st.integers(0, 9)
)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.lists(ENTRIES, max_size=8), TIMES), max_size=4), TIMES, st.booleans())
def test_sums_equal_those_of_the_requests_that_are_kept(tmp_path_factory, writes, since, erases):
    database = Database(tmp_path_factory.mktemp("history") / "file")
    kept = []
    for entries, now in writes:
        database.add(entries, {}, FOR_EVER._replace(keep=3600), now)
        kept = [one for one in [*kept, *entries] if one.figures.at >= now - 3600]
    if erases:
        assert database.erase(["bo"]) == sum(one.owner == "bo" for one in kept)
        kept = [one for one in kept if one.owner != "bo"]
    assert {key.digest for key in database.keys()} == {one.owner for one in kept}  # noqa: SIM118
    for by, owner in (("key", None), ("day", None), ("model", "ann")):
        asked = [e for e in kept if e.figures.at >= since and owner in (None, e.owner)]
        requests = Counter()
        tokens = Counter()
        for one in asked:
            label = one.owner if by == "key" else getattr(one.figures, by)
            requests[label] += 1
            tokens[label] += one.figures.tokens_generated
        expected = {label: (count, tokens[label]) for label, count in requests.items()}
        assert generated(database, by, since, owner) == expected


def test_the_file_stays_under_its_cap_by_losing_its_oldest_requests(tmp_path):
    database = Database(tmp_path / "file", most_bytes=100_000)
    for day in range(6):
        entries = [entry(NOW + day * DAY + second) for second in range(500)]
        database.add(entries, {}, FOR_EVER, NOW)
        assert database.path.stat().st_size <= 100_000
    days = generated(database, "day")
    assert "20000" not in days
    assert days["20005"] == (500, 500)
    assert "20004" in days
    assert database.path.stat().st_size > 90_000  # its count of rows varies with SQLite


def test_nothing_of_an_erased_key_is_left_in_the_file(tmp_path):
    database = Database(tmp_path / "file")
    database.add([entry(NOW, "the-erased", "only-hers"), entry(NOW)], {}, FOR_EVER, NOW)
    database.erase(["the-erased"])
    (file,) = tmp_path.iterdir()
    assert b"the-erased" not in file.read_bytes()
    assert b"only-hers" not in file.read_bytes()


VERSION_1 = """
PRAGMA application_id = 1937207410;
PRAGMA user_version = 1;
CREATE TABLE keeper (config, port, keep);
CREATE TABLE keys (number INTEGER PRIMARY KEY, digest UNIQUE, id, name);
CREATE TABLE requests (key, at, day, model, route, status, error, cache, {sums});
CREATE TABLE hours (hour, day, model, key, requests, {sums}, PRIMARY KEY (hour, day, model, key));
CREATE TABLE speeds (
    model PRIMARY KEY, at, prompt_tokens, prompt_seconds, reply_tokens, reply_seconds
);
INSERT INTO keeper VALUES (x'2f612e79616d6c', 8080, 0);
INSERT INTO keys VALUES (1, 'ann', '0a1b2c3d', 'ann');
INSERT INTO requests VALUES (1, 3700.5, '1970-01-01', 'a', '/infill', 200, NULL, 'slot', {one});
INSERT INTO hours VALUES (1, '1970-01-01', 'a', 1, 1, {one});
INSERT INTO speeds VALUES ('a', 3700.5, 100, 2, 30, 3);
""".format(
    sums="""has_failed, tokens_reused, tokens_evaluated, tokens_generated, queue, load, restore,
    prompt, generation, total, saved_by_cache, saved_by_evaluating_ahead, saved_by_loading_ahead""",
    one="0, 900, 100, 30, 1, 2, 3, 2000, 3000, 5006, 7000, 500, 250",
)


def test_version_1_is_read_and_added_to(tmp_path):
    database = Database(tmp_path / "file")
    sqlite3.connect(database.path).executescript(VERSION_1).connection.close()
    assert (database.keeper(), database.timings()) == (FOR_EVER, {"a": Timings(100, 2, 30, 3)})
    for since in (0, 3700):  # from the hours, and from the requests
        (row,) = database.sums("key", since, None, {})
        assert (row.key, row.key_id, row.tokens, row.seconds_saved) == (
            "ann",
            "0a1b2c3d",
            1030,
            7.5,
        )
        assert (row.seconds.total, row.saved.loaded_ahead) == (5.006, 0.25)
    database.add([entry(NOW)], {}, FOR_EVER, NOW)
    assert generated(database, "key") == {"ann": (2, 31)}
    assert places.path_for("/a.yaml").parts[-2:] == (
        "usage",
        "f01e266a5ab9b808fa589889a7d2aac3.sqlite",
    )


@pytest.mark.parametrize(
    ("script", "is_damage"),
    [("CREATE TABLE activity (id)", True), (VERSION_1 + "PRAGMA user_version = 2", False)],
)
def test_another_programs_or_a_later_versions_file_is_never_written(tmp_path, script, is_damage):
    database = Database(tmp_path / "file")
    sqlite3.connect(database.path).executescript(script).connection.close()
    before = database.path.read_bytes()
    with pytest.raises(HistoryError) as raised:
        database.add([entry(NOW)], {}, FOR_EVER, NOW)
    assert isinstance(raised.value, Damaged) == is_damage
    assert database.path.read_bytes() == before


def test_a_moved_config_keeps_its_history_and_an_expired_one_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "beside").touch()
    earlier = {
        "moved": (80, 0),
        "beside": (80, 0),
        "elsewhere": (81, 9 * DAY),
        "expired": (82, DAY),
    }
    for name, (port, keep) in earlier.items():
        keeper = Keeper(str(tmp_path / name), port, keep)
        database = Database(places.path_for(keeper.config))
        database.add([entry(NOW, model=name)], {}, keeper, NOW)
        os.utime(database.path, (NOW, NOW))
    places.look_after_others(Keeper(str(tmp_path / "new"), 80, DAY), NOW + 2 * DAY)
    found = {
        name: list(generated(Database(places.path_for(str(tmp_path / name))), "model"))
        for name in ("new", *earlier)
    }
    assert found == {
        "new": ["moved"],
        "moved": [],
        "beside": ["beside"],
        "elsewhere": ["elsewhere"],
        "expired": [],
    }
