"""However a config is cut, it lets in nobody whom the whole one kept out."""

import contextlib
import re
from argparse import Namespace

import pytest

from swapper.cli.configs import source_of
from swapper.config.problems import ConfigError

MODELS = "startPort: 5800\nmodels: {}\n"
KEYS = """apiKeys:
  - sk-admin
  - ${env.BOSS}
  - sk-${env.BOSS}
  - name: ann
    key: sk-ann
    role: user
    # Only the small ones.
    models:
      - a*-small
      - a
  - "sk-quoted"
  - {key: sk-flow, models: [a]}
  - &boss
    key: sk-boss
    role: admin
  - <<: *boss
    key: sk-heir
    role: user
  - key: sk-kid
    models: [a]
"""
FEW_KEYS = "startPort: 5800\napiKeys:\n- sk-admin\n- key: sk-kid\n  models: [a]\n"
CLUSTER = """apiKeys: [sk-admin]
cluster:
  name: n
  nats: nats://127.0.0.1:9
  advertise: http://127.0.0.1:9
  secret: the-nodes-secret
"""
LAYOUTS = {  # the last file is the one that is cut
    "keys last": [MODELS + KEYS],
    "keys first": [FEW_KEYS + "models: {}\n"],
    "a macro last": [MODELS + "apiKeys:\n- ${key}\nmacros:\n  key: sk-admin\n"],
    "a cluster last": [MODELS + CLUSTER],
    "beside an empty list": ["apiKeys: []\n", FEW_KEYS],
    "beside other keys": ["apiKeys: [sk-first]\n", FEW_KEYS],
}


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("BOSS", "from-outside")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "parts").mkdir()
    return tmp_path / "parts"


def source(folder):
    return source_of(Namespace(config_dir=folder, listen="127.0.0.1:8080"))


def start(file, listen="127.0.0.1:8080"):
    """The keys of a server that starts with this file."""
    started = source_of(Namespace(config=file, listen=listen))
    config, _ = started.read()
    assert started.remember_keys() == []
    return list(config.api_keys)


def serving(folder, *texts):
    """The source of a server that has started with these files, and its config."""
    for number, text in enumerate(texts):
        (folder / f"{number}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    started = source(folder)
    config, _ = started.read()
    return started, config


def gains(before, after):
    """What somebody may do now, and could not before."""
    if not after.api_keys:
        yield "no key is needed"
    if after.cluster and after.cluster.secret != before.cluster.secret:
        yield f"the cluster's secret is {after.cluster.secret}"
    for secret, key in after.api_keys.items():
        old = before.api_keys.get(secret)
        if old is None:
            yield f"{secret} is a key"
        elif key.role == "admin" and old.role == "user":
            yield f"{secret} is an admin's"
        elif old.models and not set(key.models or "*") <= set(old.models):
            yield f"{secret} may use {key.models}"


def gains_by_cuts(folder, texts, reader, encode=str.encode):
    """The last file is saved again with one number changed, and cut after every byte in turn."""
    edited, found = encode(texts[-1].replace("5800", "5900")), {}
    started, before = serving(folder, *map(encode, texts))
    read = reader(started)
    for length in range(len(edited) + 1):
        (folder / f"{len(texts) - 1}.yaml").write_bytes(edited[:length])
        with contextlib.suppress(ConfigError):
            found |= dict.fromkeys(gains(before, read()[0]), edited[:length][-20:])
    assert read()[0].api_keys == before.api_keys
    return found


@pytest.mark.parametrize("texts", LAYOUTS.values(), ids=LAYOUTS)
def test_no_cut_gains_anything_by_a_reload(folder, texts):
    assert gains_by_cuts(folder, texts, lambda started: started.read) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_nor_does_a_cut_of_a_file_from_windows(folder, encoding):
    def encode(text):
        mark = "\ufeff" * encoding.endswith("be")
        return f"{mark}# Café\n{text}".replace("\n", "\r\n").encode(encoding)

    assert gains_by_cuts(folder, [FEW_KEYS], lambda started: started.read, encode) == {}


@pytest.mark.parametrize("texts", LAYOUTS.values(), ids=LAYOUTS)
def test_no_cut_gains_anything_by_a_restart(folder, texts):
    def restarting(started):
        assert started.remember_keys() == []
        return lambda: source(folder).read()

    assert gains_by_cuts(folder, texts, restarting) == {}
    note, port = sorted((folder.parent / "state/swapper/known-keys").iterdir())
    assert not re.search("sk-|from-outside|nodes-secret", note.read_text() + port.read_text())


LONG_KEY = "sk-admin-0123456789abcdefghijklmnopqrstuvwxyz"


@pytest.mark.parametrize(
    "text",
    [
        "apiKeys:\n- SECRET\n",
        "apiKeys:\n- sk-other\n- key: SECRET\n",
        "apiKeys: ['${env.BOSS}']\n",
        CLUSTER.replace("the-nodes-secret", "SECRET"),
    ],
    ids=["a key", "a user's key", "a variable", "the cluster's secret"],
)
def test_no_stump_starts_though_its_file_looks_whole(tmp_path, monkeypatch, text):
    def start_with(secret):
        monkeypatch.setenv("BOSS", secret)
        (tmp_path / "c.yaml").write_text(text.replace("SECRET", secret))
        return start(tmp_path / "c.yaml")

    start_with(LONG_KEY)
    for length in range(1, len(LONG_KEY)):
        with pytest.raises(ConfigError) as refusal:
            start_with(LONG_KEY[:length])
        assert "sk-" not in str(refusal.value)
    start_with("a-shorter-one-that-is-new")


@pytest.mark.parametrize("last_line", ["sk-", "na"])
def test_nor_does_the_stump_of_an_added_entry(tmp_path, last_line):
    file = tmp_path / "c.yaml"
    file.write_text("apiKeys:\n- sk-admin\n")
    start(file)
    file.write_text(f"apiKeys:\n- sk-admin\n- {last_line}\n")
    with pytest.raises(ConfigError, match=r"apiKeys\.1: this key"):
        start(file)


def test_the_guard_follows_a_config_that_is_renamed(tmp_path):
    old = tmp_path / "c.yaml"
    old.write_text(MODELS + "apiKeys:\n- sk-admin\n")
    start(old)
    new = old.rename(tmp_path / "d.yaml")
    new.write_text(MODELS + "apiKeys:\n- sk-\n")
    with pytest.raises(ConfigError, match=r"apiKeys\.0: this key"):
        start(new)
    new.write_text(MODELS)
    for listen in (None, ":8080"):
        with pytest.raises(ConfigError, match=r"c\.yaml: .* is gone.*`apiKeys: \[\]`"):
            start(new, listen)
    assert start(new, "127.0.0.1:8081") == []
    new.write_text(MODELS + "apiKeys: []\n")
    assert start(new) == []
    new.write_text(MODELS)
    assert start(new) == []


def test_the_guard_follows_a_folder_that_is_moved(folder):
    started, _ = serving(folder, "apiKeys: []\n", FEW_KEYS)
    started.remember_keys()
    moved = folder.rename(folder.with_name("moved"))
    (moved / "1.yaml").write_text("startPort: 5800\n")
    with pytest.raises(ConfigError, match=r"moved[/\\]1\.yaml: this file has lost its apiKeys"):
        source(moved).read()


def test_another_config_on_the_same_port_needs_no_keys(tmp_path):
    guarded = tmp_path / "c.yaml"
    guarded.write_text(FEW_KEYS)
    start(guarded)
    other = tmp_path / "d.yaml"
    other.write_text(MODELS)
    assert start(other) == []
    guarded.unlink()
    assert start(other) == []


@pytest.mark.parametrize("last_line", ["sk-", "sk-ki", "sk-gon", "key", "na", "${env.BO"])
def test_a_stump_is_refused_also_in_a_file_that_looks_whole(folder, last_line):
    started, _ = serving(folder, "apiKeys: [sk-admin, sk-kid, sk-gone]\n")
    (folder / "0.yaml").write_text("apiKeys: [sk-admin, sk-kid]\n")
    started.read()
    (folder / "0.yaml").write_text(f"apiKeys:\n- sk-admin\n- {last_line}\nstartPort: 1\n")
    with pytest.raises(ConfigError, match=r"0\.yaml:3: apiKeys\.1: this key") as refusal:
        started.read()
    assert "sk-" not in str(refusal.value)


def test_a_file_or_folder_that_is_gone_takes_no_last_key_away(folder, tmp_path):
    started, _ = serving(folder, MODELS + "apiKeys: []\n", "apiKeys: [one]", "apiKeys: [two]")
    (folder / "2.yaml").unlink()
    assert list(started.read()[0].api_keys) == ["one"]
    (folder / "1.yaml").unlink()
    with pytest.raises(ConfigError, match=r"1\.yaml: this file had apiKeys and is gone"):
        started.read()
    with pytest.raises(ConfigError, match="gone: can't read this folder"):
        source_of(Namespace(config=folder / "0.yaml", config_dir=tmp_path / "gone")).read()


EDITS = {
    "no keys": ("apiKeys: []", {}),
    "the last key removed": ("apiKeys:\n- sk-admin\n", {"sk-admin": None}),
    "a new key": ("apiKeys:\n- sk-other\n", {"sk-other": None}),
    "a longer key": ("apiKeys:\n- sk-admin-2\n", {"sk-admin-2": None}),
    "a closed list, no line break": ("apiKeys: [sk-other]", {"sk-other": None}),
    "quotes, no line break": ("apiKeys:\n- 'sk-other'", {"sk-other": None}),
    "the same key, no line break": ("startPort: 1\napiKeys:\n- sk-admin", {"sk-admin": None}),
    "more models": ("apiKeys:\n- key: sk-kid\n  models: ['*']\n", {"sk-kid": ("*",)}),
    "no limit, and more below": ("apiKeys:\n- key: sk-kid\nstartPort: 1\n", {"sk-kid": None}),
    "no limit, in braces": ("apiKeys:\n- {key: sk-kid}\n", {"sk-kid": None}),
    "now an admin": ("apiKeys:\n- key: sk-kid\n  role: admin\n", {"sk-kid": None}),
}


@pytest.mark.parametrize(("text", "expected"), EDITS.values(), ids=EDITS)
def test_an_edit_on_purpose_is_carried_out(folder, text, expected):
    started, _ = serving(folder, "apiKeys:\n- sk-admin\n- key: sk-kid\n  models: [a]\n")
    started.remember_keys()
    (folder / "0.yaml").write_text(text)
    for config, _ in (source(folder).read(), started.read()):
        assert {secret: key.models for secret, key in config.api_keys.items()} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("apiKeys: ['sk-${env.EMPTY}']", "the variable EMPTY is empty"),
        ("apiKeys: [{key: 'sk-${env.EMPTY}'}]", "the variable EMPTY is empty"),
        ("apiKeys: ${env.EMPTY}", "the variable EMPTY is empty"),
        ("macros: {k: '${env.EMPTY}'}\napiKeys: ['sk-${k}']", "the macro k is empty"),
        ("apiKeys:\n- ${env.BOSS", "in the middle of a macro"),
        ("\u200bapiKeys: [sk-admin]", 'Write "apiKeys"'),
        ("models:\n  a:\n    cmd: sh ${PORT}\n    apiKeys: [sk-admin]", "at the start of its line"),
        ("api_keys: [sk-admin]", 'Write "apiKeys"'),
    ],
)
def test_a_first_start_refuses_what_can_only_be_a_slip(folder, monkeypatch, text, words):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(ConfigError, match=words):
        serving(folder, text)
