"""What a release has stored must open in every later one. These samples are never edited."""

from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from swapper.cache.snapshots import files, folders
from swapper.config.types import Model
from swapper.engines.launch import command_key
from swapper.engines.llama.command import wrapped
from swapper.engines.origin import Origin
from swapper.memory import learned
from swapper.models import mentions, pulled
from swapper.models.claims import Claimant
from swapper.models.name_book import NameBook
from swapper.runtime.pauses import Pauses
from swapper.system.clock import Clock
from swapper.telemetry.events import Events

NAME, OTHER_NAME = "0123456789abcdef", "fedcba9876543210"
SNAPSHOT_V1 = (
    '{"version":1,"identity":"abc","size":5,"checksum":"b5e9c1ad071b3e7fc779cfaa5e523818",'
    '"record":{"scope":{"owner":"me","lora":[0.5]},"text":"H0hp","prompt_end":2,"tokens":3,'
    '"conversation":"c0ffee00","session":null,"hint":null,"transient":false,"rewound":false}}'
)


def test_snapshot_version_1(tmp_path):
    (tmp_path / f"{NAME}.kv").write_bytes(b"hello")
    (tmp_path / f"{NAME}.json").write_text(SNAPSHOT_V1)
    (snapshot,) = files.scan(tmp_path)
    assert (snapshot.record.text, snapshot.record.scope.lora) == (b"\x1fHi", (0.5,))
    assert files.stamp_if_intact(snapshot)


def test_a_later_version_is_left_alone_and_a_damaged_one_is_deleted(tmp_path):
    for name, description in ((NAME, '{"version": 999}'), (OTHER_NAME, SNAPSHOT_V1[:-9])):
        (tmp_path / f"{name}.kv").write_bytes(b"hello")
        (tmp_path / f"{name}.json").write_text(description)
    assert files.scan(tmp_path) == []
    files.delete(files.unfinished(tmp_path, []))
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{NAME}.json", f"{NAME}.kv"]


def test_learned_figures_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/learned").mkdir(parents=True)
    (tmp_path / "swapper/learned/key.json").write_text(
        '{"version":1,"loaded":{"cuda0":5},"peak":{"cuda0":7},"load_seconds":1.5}'
    )
    figures = learned.read("key")
    assert (figures.loaded, figures.peak, figures.load_seconds) == ({"cuda0": 5}, {"cuda0": 7}, 1.5)


@pytest.mark.unix("what was stored has Unix's paths")
def test_snapshot_dirs_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/snapshot-dirs").mkdir(parents=True)
    note = tmp_path / "swapper/snapshot-dirs/c6558fa91f43f8bbd850509eb93b301c"
    note.write_text('{"version":1,"roots":["/old/snapshots"]}')
    roots = folders.roots_used_by("/etc/swapper/config.yaml", Path("/new/snapshots"))
    assert roots == [Path("/old/snapshots"), Path("/new/snapshots")]
    assert note.read_text() == '{"version":1,"roots":["/old/snapshots","/new/snapshots"]}'


def test_snapshot_version_1_with_an_origin(tmp_path):
    origin = '"origin":{"model":"a","command":{"`--model`":"1"},"server":{"llama.cpp":"2"}}}'
    (tmp_path / f"{NAME}.kv").write_bytes(b"hello")
    (tmp_path / f"{NAME}.json").write_text(f"{SNAPSHOT_V1[:-1]},{origin}")
    assert files.scan(tmp_path)[0].origin == Origin("a", {"`--model`": "1"}, {"llama.cpp": "2"})


def test_snapshot_version_1_with_its_last_turn(tmp_path):
    last_turn = '"last_turn":{"model":"a","at":1.5,"tokens":4}}}'
    (tmp_path / f"{NAME}.kv").write_bytes(b"hello")
    (tmp_path / f"{NAME}.json").write_text(f"{SNAPSHOT_V1[:-2]},{last_turn}")
    turn = files.scan(tmp_path)[0].record.last_turn
    assert (turn.model, turn.at, turn.tokens) == ("a", 1.5, 4)


@pytest.mark.unix("what was stored has Unix's paths")
def test_wrapped_server_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    model = Model(cmd=("./start",))
    (tmp_path / "swapper/wrapped-servers").mkdir(parents=True)
    (tmp_path / f"swapper/wrapped-servers/{command_key(model)}.json").write_text(
        '{"version":1,"inputs":{"/no/start":[]},'
        '"process":{"argv":["/bin/llama-server","-c","8"],"env":{"GGML_X":"1"},"cwd":"/"}}'
    )
    assert wrapped.recall(model).flags().words == ("-c", "8")


def test_learned_figures_version_1_with_a_correction(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/learned").mkdir(parents=True)
    (tmp_path / "swapper/learned/key.json").write_text(
        '{"version":1,"loaded":{},"peak":{},"load_seconds":1,"at_least":{"cuda0":9}}'
    )
    assert learned.read("key").at_least == {"cuda0": 9}


def test_pause_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/pauses").mkdir(parents=True)
    note = tmp_path / "swapper/pauses/c6558fa91f43f8bbd850509eb93b301c.json"
    note.write_text('{"version":1,"until":4102444800.5}')
    pauses = Pauses(Events(Clock()), Clock(), SimpleNamespace(pause=lambda until: None))
    anyio.run(pauses.open, "/etc/swapper/config.yaml")
    assert pauses.current.until == 4102444800.5


def test_a_pulled_models_record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = pulled.Pulled("acme/Tiny", "Q8_0", "/cache/models--acme--Tiny", ["ab"])
    record.store()
    (path,) = (tmp_path / "swapper/pulled").iterdir()
    assert (path.name, path.read_text()) == (
        "568e3d6282b06218b22bc3b87fb593d5.json",
        '{"repository":"acme/Tiny","quant":"Q8_0","folder":"/cache/models--acme--Tiny",'
        '"blobs":["ab"],"version":1}',
    )
    assert pulled.find("hf.co/acme/tiny") == record


def test_a_pulled_models_record_with_its_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/pulled").mkdir(parents=True)
    (tmp_path / "swapper/pulled/568e3d6282b06218b22bc3b87fb593d5.json").write_text(
        '{"repository":"acme/Tiny","quant":"Q8_0","folder":"/cache/models--acme--Tiny",'
        '"blobs":["ab"],"version":1,"commit":"cd","files":["t.gguf"],'
        '"made":{"blobs/ab":5,"snapshots/cd/t.gguf":6}}'
    )
    record = pulled.find("acme/Tiny")
    assert (record.commit, record.files) == ("cd", ["t.gguf"])
    assert record.made == {"blobs/ab": 5, "snapshots/cd/t.gguf": 6}


@pytest.mark.unix("what was stored has Unix's paths")
def test_model_names_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper").mkdir()
    (tmp_path / "swapper/model-names.json").write_text(
        '{"version":1,"claims":[{"name":"chat","owner":"/m/models--a--b/snapshots/*/chat.gguf",'
        '"revision":"cd","stamp":[1,2,3]}]}'
    )
    book = NameBook(may_write=True)
    grants = book.grant([Claimant("/m/new/chat.gguf", ("chat", "new/chat"))], [Path("/m")], [])
    assert grants.names == {"/m/new/chat.gguf": ("new/chat",)}
    assert book.served_revisions() == {"/m/models--a--b/snapshots/*/chat.gguf": "cd"}


def test_model_names_of_a_later_version_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper").mkdir()
    path = tmp_path / "swapper/model-names.json"
    path.write_text('{"version":999}')
    book = NameBook(may_write=True)
    notes = []
    book.grant([Claimant(str(Path("/m/a/chat.gguf")), ("chat",))], [Path("/m")], notes)
    grants = book.grant(
        [Claimant(str(Path("/m/b/chat.gguf")), ("chat", "b/chat"))], [Path("/m")], []
    )
    assert grants.withheld == {"chat": "b/chat"}  # it remembers for as long as it runs
    assert "a later version of swapper" in notes[0]
    assert path.read_text() == '{"version":999}'


def test_named_files_version_1(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    mentions.Note("/", None, None, [mentions.Mention("a model", ("/x.gguf",))]).store()
    (path,) = (tmp_path / "swapper/named-files").iterdir()
    assert path.name == "721c7e24eea3964542751736b6d85d34.json"
    assert path.read_text() == (
        '{"source":"/","file":null,"config_dir":null,'
        '"mentions":[{"by":"a model","paths":["/x.gguf"]}],"version":1}'
    )
    assert mentions.gather() == [mentions.Mention("a model", ("/x.gguf",))]
