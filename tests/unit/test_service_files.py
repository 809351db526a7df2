"""The files that a service reads: its variables, and the state that an earlier unit has left."""

import json
import os
import re

import pytest

from swapper.service import former_state
from swapper.system import env_file
from swapper.system.storage import state_home
from tests.support.env_files import ENV_FILES
from tests.support.servers import ROOT


@pytest.mark.parametrize("text, expected", ENV_FILES.values(), ids=ENV_FILES)
def test_an_environment_file_is_read_as_systemd_does(text, expected):
    assert env_file.parse(text) == expected


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The former state folder and the user's, as a new unit for the system names them."""
    former = tmp_path / "var/swapper"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("STATE_DIRECTORY", str(former))
    monkeypatch.setenv("SWAPPER_FORMER_STATE", str(former))
    return former, tmp_path / ".local/state/swapper"


def put(folder, records, written_at=1000):
    for name, record in records.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(record if isinstance(record, str) else json.dumps(record))
        os.utime(path, (written_at, written_at))


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): json.loads(path.read_text()) for path in files}


@pytest.mark.unix("only a unit of systemd has a former state folder")
def test_the_former_state_joins_the_users(folders):
    former, users = folders
    stays = {"config.yaml": {"models": {}}, "notes/a.json": {}}
    put(former, {"learned/new.json": {"version": 1, "by": "service"}}, written_at=3000)
    services = {
        "pauses/a.json": {"version": 1, "until": None},
        "learned/old.json": {"version": 1, "by": "service"},
        "learned/damaged.json": {"version": 1, "by": "service"},
        "known-keys/later.json": {"version": 1},
        "model-names.json": {"version": 1, "claims": ["service's", "both"]},
        "snapshot-dirs/a": {"version": 1, "roots": ["/var/cache"]},
        "pulled/a.json": {"version": 1, "commit": "old", "blobs": ["a"], "made": {"a": 1}},
    }
    put(former, stays | services)
    own = {
        "learned/new.json": {"version": 1, "by": "user"},
        "learned/old.json": {"version": 1, "by": "user"},
        "learned/damaged.json": "{",
        "known-keys/later.json": {"version": 2},
        "model-names.json": {"version": 1, "claims": ["both", "user's"]},
        "snapshot-dirs/a": {"version": 1, "roots": ["/home"]},
        "pulled/a.json": {"version": 1, "commit": "new", "made": {"b": 2}},
    }
    put(users, own, written_at=2000)
    assert (former_state.take_over(), state_home(), read(former)) == ([], users, stays)
    assert read(users) == {
        "pauses/a.json": {"version": 1, "until": None},
        "learned/new.json": {"version": 1, "by": "service"},
        "learned/old.json": {"version": 1, "by": "user"},
        "learned/damaged.json": {"version": 1, "by": "service"},
        "known-keys/later.json": {"version": 2},
        "model-names.json": {"version": 1, "claims": ["service's", "both", "user's"]},
        "snapshot-dirs/a": {"version": 1, "roots": ["/var/cache", "/home"]},
        "pulled/a.json": {"version": 1, "commit": "new", "blobs": ["a"], "made": {"a": 1, "b": 2}},
    }


@pytest.mark.parametrize("case", ["a released unit", "no home", "half a move", "linked folders"])
@pytest.mark.unix("only a unit of systemd has a former state folder")
def test_the_former_state_stays_whole_and_in_use(folders, monkeypatch, case):
    former, users = folders
    records = {"learned/a.json": {"version": 1}, "pauses/a.json": {"version": 1}}
    put(former, records)
    if case == "a released unit":
        monkeypatch.delenv("SWAPPER_FORMER_STATE")
    elif case == "no home":
        monkeypatch.setenv("HOME", os.devnull)
    elif case == "half a move":
        put(users, {"pauses": "a file in the folder's place"})
    else:
        users.parent.mkdir(parents=True)
        users.symlink_to(former)
    assert len(former_state.take_over()) == (case in ("no home", "half a move"))
    assert (state_home().resolve(), read(former)) == (former, records)


def test_all_that_a_server_stores_is_moved():
    """A released unit may run this version for a while, before it is installed anew."""
    sources = (path for path in ROOT.glob("swapper/**/*.py") if "cli" not in path.parts[-2:])
    text = "".join(path.read_text("utf-8") for path in sources)
    assert set(re.findall(r'state_home\(\) / "(.+?)"', text)) == set(former_state.STORED)
