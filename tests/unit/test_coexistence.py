"""Groups, matrix and priorities, from the config to the scheduler's choices."""

import json

import jsonschema
import pytest
import yaml

from swapper.config.problems import ConfigError
from swapper.config.reader import load
from swapper.config.schema import json_schema
from swapper.runtime.specs import spec_of
from tests.support.scheduling import Bench
from tests.support.servers import ROOT

MODELS = {name: {"cmd": "run ${PORT}"} for name in "abcd"}


@pytest.fixture
def read(tmp_path):
    def read(**keys):
        (tmp_path / "c.yaml").write_text(
            yaml.safe_dump({"models": MODELS, **keys}, sort_keys=False)
        )
        return load(tmp_path / "c.yaml").config

    return read


def bench_of(config, loaded=""):
    need, budget = {"gpu": 4}, config.budget and {"gpu": config.budget}
    specs = (spec_of(model, config, need) for model in config.models.values())
    bench = Bench(*specs, budget=budget, combinations=config.combinations)
    for name in loaded:
        bench.run(name)
    return bench


def group(members, **keys):
    return {"members": list(members), **keys}


TOGETHER = {"g": group("abc", swap=False)}
MATRIX = {"vars": {"x": "a"}, "sets": {"z": "+pick & c", "pick": "(x | b)", "ab": "a&b"}}
CASES = {  # config, loaded, asked, stopped
    "one at a time": ({}, "a", "b", "a"),
    "a group that swaps": ({"groups": {"g": group("ab", exclusive=False)}}, "ca", "b", "a"),
    "an exclusive group": ({"groups": TOGETHER}, "ab", "d", "ab"),
    "a persistent group": ({"groups": {"g": group("a", persistent=True)}}, "ab", "c", "b"),
    "a guest leaves for a loaded exclusive model": (
        {"groups": {"g": group("b", exclusive=False)}},
        "ab",
        "a",
        "b",
    ),
    "the newer spelling": (
        {"routing": {"router": {"settings": {"groups": TOGETHER}}}},
        "ab",
        "c",
        "",
    ),
    "a budget within a group": ({"groups": TOGETHER, "budget": "8B"}, "ab", "c", "a"),
    "a group within a budget": (
        {"groups": {"g": group("ab", exclusive=False)}, "budget": "99B"},
        "acd",
        "b",
        "a",
    ),
    "a tie goes to the first set": ({"matrix": MATRIX}, "ab", "c", "b"),
    "the cheapest eviction": ({"matrix": MATRIX | {"evict_costs": {"b": 5}}}, "ab", "c", "a"),
    "in no set, it runs alone": ({"matrix": MATRIX}, "ab", "d", "ab"),
    "a budget within a matrix": (
        {"matrix": {"sets": {"s": "a & b & c"}}, "budget": "8B"},
        "ab",
        "c",
        "a",
    ),
}


@pytest.mark.parametrize(("keys", "loaded", "asked", "stopped"), CASES.values(), ids=CASES)
def test_who_must_leave(read, keys, loaded, asked, stopped):
    actions = bench_of(read(**keys), loaded).ask(asked)
    assert "".join(action[-1] for action in actions if action.startswith("stop")) == stopped


def test_priority_reorders_turns_but_cannot_starve(read):
    priorities = {"priority": {"c": 9, "d": 9}}
    bench = bench_of(read(routing={"scheduler": {"settings": {"fifo": priorities}}}))
    bench.run("a", busy=True)
    order, running, open_requests = [], "a", [1]
    bench.ask("b")
    while running != "b":
        bench.ask("c")
        bench.ask("d")
        bench.after(1000)
        for request in open_requests:
            bench.done(request)
        running = bench.exited(running)[0][-1]
        open_requests = [int(action.split()[1]) for action in bench.loaded(running)]
        order.append(running)
    assert order == ["c", "d", "b"]


ERRORS = {
    "unknown member": ({"groups": {"g": group("ae")}}, "groups.g.members.1: there is no model"),
    "member twice": ({"groups": {"g": group("a"), "h": group("a")}}, 'already in "g"'),
    "both kinds": ({"groups": TOGETHER, "matrix": MATRIX}, "can't both be used"),
    "both spellings": (
        {"groups": TOGETHER, "routing": {"router": {"settings": {"groups": TOGETHER}}}},
        "one spelling",
    ),
    "a cycle": ({"matrix": {"sets": {"s": "+t", "t": "a | +s"}}}, "matrix.sets.t: +s leads back"),
    "an open bracket": ({"matrix": {"sets": {"s": "(a & b"}}}, "not closed"),
    "an unknown operand": ({"matrix": {"sets": {"s": "a & e"}}}, '"e" is no var'),
    "unknown priority": (
        {"routing": {"scheduler": {"settings": {"fifo": {"priority": {"e": 1}}}}}},
        "no model",
    ),
    "a selector's name": (
        {"selectors": {"a": {"strategy": "pin", "targets": ["b"]}}},
        "already has this name",
    ),
    "no strategy": ({"selectors": {"s": {"targets": ["b"]}}}, "`strategy` is missing"),
    "an unknown pin": (
        {"profiles": {"p": {"pins": {"x": "e"}}}},
        "profiles.p.pins.x: there is no model",
    ),
}


@pytest.mark.parametrize(("keys", "message"), ERRORS.values(), ids=ERRORS)
def test_errors(read, keys, message):
    with pytest.raises(ConfigError) as raised:
        read(**keys)
    assert message in str(raised.value)


def test_the_shipped_schema_is_current_and_accepts_the_examples():
    schema = json.loads((ROOT / "configs/swapper.schema.json").read_text())
    assert schema == json_schema(), "run: swapper config schema > configs/swapper.schema.json"
    for path in (ROOT / "configs").glob("*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"models": {"a": {"env": {"A": "b"}}}}, schema)
