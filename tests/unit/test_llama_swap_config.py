"""Keys that llama-swap gained after v250, and the lists of models that other servers send."""

import json

import anyio
import pytest
import yaml

from swapper.config import peer_rules
from swapper.config.listed import Listed
from swapper.config.problems import ConfigError
from swapper.config.reader import load
from swapper.config.sections import Advertised, Cors
from swapper.engines import model_lists
from swapper.runtime.peers.stored import StoredLists
from swapper.system.clock import Clock
from swapper.telemetry.events import Events


@pytest.fixture
def read(tmp_path):
    def read(model=None, **keys):
        config = {"models": {"a": {"cmd": "run ${PORT}", **(model or {})}}, **keys}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        return load(tmp_path / "c.yaml")

    return read


def peer(**keys):
    return {"peers": {"far": {"proxy": "http://127.0.0.1:1", **keys}}}


def cors(**keys):
    return {"security": {"cors": keys}}


PINNED = {"strategy": "pin", "targets": ["a"]}
WARNED = {  # Earlier releases have loaded all of these.
    "the tunnel": ({"tailcat": {"allow": ["*"]}}, "has no Tailcat tunnel"),
    "the help agent": ({"helpagent": {"disable": False}}, "has no help agent"),
    "captures": ({"store": {"path": "x.db", "persistCaptures": True}}, "keeps no captures"),
    "an alias that is the id": ({"model": {"aliases": ["a"]}}, "is its id already"),
    "idle capacities": ({"model": {"capacities": {"gpu": 1}}}, "has no effect without"),
    "a limit of 0": ({"maxRequestBodyMB": 0}, "Until then, `maxRequestBodyMB` is ignored"),
    "a note under a new key": ({"security": "later"}, "Until then, `security` is ignored"),
    "an anchor under one": ({"security": {"cmd": "run ${PORT}"}}, "`security` is ignored"),
    "an unknown profile": ({"hooks": {"on_startup": {"profile": "p"}}}, 'no profile "p"'),
    "no_evict without fit": (
        {"selectors": {"s": PINNED | {"settings": {"no_evict": True}}}},
        "only with `strategy: fit`",
    ),
    "remove first": (peer(models=["remove x", "add ."]), "models.0: nothing has been added"),
    "a broken pattern": (peer(models=["add .", "remove ("]), "models.1: this is not a regular"),
    "no pattern": (peer(models=["add"]), "this rule has no pattern"),
    "asking too often": (peer(models=["m"], catalog={"refresh": 1}), "this is too often"),
    "settings for no site": (cors(maxAge=5), "`allowedOrigins` is missing"),
    "credentials for all": (cors(allowedOrigins=["*"], allowCredentials=True), "every site"),
    "two headers in one": (
        cors(allowedOrigins=["https://a.example"], exposedHeaders=["a\nb: c"]),
        "not the name of a method or a header",
    ),
}


@pytest.mark.parametrize(("keys", "warning"), WARNED.values(), ids=WARNED)
def test_it_loads_with_a_warning_and_opens_nothing(read, keys, warning):
    loaded = read(**keys)
    (only,) = loaded.report.warnings
    assert warning in only
    assert loaded.config.cors == Cors()
    assert not any(far.catalog_settings for far in loaded.config.peers.values())


REFUSED = {
    "a peer behind the tunnel": (peer(proxy="tailcat://hush"), "has no Tailcat tunnel"),
    "both, and more": ({"logToStdout": "both,http"}, "some of proxy, upstream and http"),
    "a name that no peer will list": (
        peer(models=["m"]) | {"defaultModel": "far/other"},
        'there is no model "far/other"',
    ),
}


@pytest.mark.parametrize(("keys", "error"), REFUSED.values(), ids=REFUSED)
def test_it_is_refused(read, keys, error):
    with pytest.raises(ConfigError, match=error) as raised:
        read(**keys)
    assert "hush" not in str(raised.value)


def test_lists_of_logs(read):
    assert read(logToStdout=" Upstream , http").config.printed_logs == {"upstream", "http"}
    assert read(logToStdout="both").config.printed_logs == {"proxy", "upstream", "http"}
    assert read(logToStdout="none").config.printed_logs == set()


CHOSEN = {
    "everything": ([], "elk fox-1 fox-2b"),
    "ids alone": (["fox-1", "added"], ""),
    "anywhere in the id": (["add ox"], "fox-1 fox-2b"),
    "in order": (["add .", "remove\tfox", "  add  2b$ "], "elk fox-2b"),
    "Go's classes": (["add -[[:digit:]]\\z"], "fox-1"),
}


@pytest.mark.parametrize(("entries", "chosen"), CHOSEN.values(), ids=CHOSEN)
def test_rules(entries, chosen):
    rules = peer_rules.rules_among(entries)
    assert peer_rules.choose(rules, ["fox-2b", "elk", "fox-1"]) == chosen.split()


def test_odd_rows_cost_only_themselves():
    deep = json.loads("[" * 50 + "]" * 50)
    odd = {"id": "a", "name": 5, "status": "up", "max_model_len": True, "context_window": 70}
    odd |= {"architecture": {"input_modalities": [{}, "file", "text"]}}
    odd |= {"meta": {"llamaswap": {"type": [], "deep": deep, "flat": [1]}, "n_ctx_train": 9}}
    rows = [None, "b", {"id": 3}, {"id": "two\nlines"}, {"id": "x" * 9999}, odd, {"id": "a"}]
    assert model_lists.read(json.dumps({"data": rows}).encode()) == [
        Listed(
            id="a", metadata={"flat": [1]}, capabilities=Advertised(inputs=("text",), context=70)
        )
    ]


LISTS = {
    '{"object": "list", "data": null}': [],
    '[{"id": "a"}]': ["a"],
    '{"data": [{"id": "a", "context_length": 1e400}, {"id": "b"}]}': ["b"],
}


@pytest.mark.parametrize(("body", "ids"), LISTS.items())
def test_other_shapes_of_lists(body, ids):
    assert [row.id for row in model_lists.read(body.encode())] == ids


def test_stored_lists_version_1(tmp_path, monkeypatch):
    """This sample is never edited."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "swapper/peers").mkdir(parents=True)
    (tmp_path / "swapper/peers/742288131cc516722c32d40315262f68.json").write_text(
        '{"version":1,"lists":{"source":{"fetched_at":5,"rows":[{"id":"m","is_second_hand":true,'
        '"metadata":{"a":1},"capabilities":{"inputs":["text"],"context":7}}]}}}'
    )
    stored = StoredLists(Events(Clock()))
    anyio.run(stored.open, "name")
    (row,) = stored.get("source").rows
    assert (row.id, row.is_second_hand, row.capabilities.context) == ("m", True, 7)
