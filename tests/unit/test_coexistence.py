"""Groups, matrix, pools and priorities, from the config to the scheduler's choices."""

import itertools
import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from swapper.config.problems import ConfigError
from swapper.config.reader import load
from swapper.config.schema import json_schema
from swapper.runtime.specs import spec_of
from swapper.scheduling import messages as m
from swapper.scheduling.pools import Holder, cheapest_to_evict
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
    bench = Bench(*specs, budget=budget, combinations=config.combinations, pools=config.pools)
    for name in loaded:
        bench.run(name)
    return bench


def group(members, **keys):
    return {"members": list(members), **keys}


def pooled(sizes, costs=None, **amounts):
    """A config with the capacity router. A bare number is an amount of the pool `gpu`."""

    def by_pool(amount):
        return amount if isinstance(amount, dict) else {"gpu": amount}

    models = {name: dict(keys) for name, keys in MODELS.items()}
    for name, amount in amounts.items():
        models[name]["capacities"] = by_pool(amount)
    for name, cost in (costs or {}).items():
        models[name]["evict_cost"] = cost
    router = {"use": "capacity", "settings": {"capacity": {"pools": by_pool(sizes)}}}
    return {"models": models, "routing": {"router": router}}


def sets(**expressions):
    return {"matrix": {"sets": expressions}}


def selector(strategy, targets):
    return {"selectors": {"s": {"strategy": strategy, "targets": list(targets)}}}


TWO_POOLS = pooled({"x": 8, "y": 8}, a={"x": 5}, b={"y": 5}, c={"x": 4, "y": 4})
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
    "an orphan beside its set": (sets(s="a & b", t="a & +auto:orphans"), "ab", "c", "b"),
    "one orphan at a time": (sets(s="a & b", t="a & +auto:orphans"), "ac", "d", "c"),
    "a var's model is no orphan": (
        {"matrix": {"vars": {"x": "b"}, "sets": {"s": "x", "t": "a & +auto:orphans"}}},
        "a",
        "b",
        "a",
    ),
    "no orphans": (sets(s="c | d", t="+auto:orphans", u="a & +t & b"), "a", "b", ""),
    "a set named like the orphans": (
        {"matrix": {"sets": {"auto:orphans": "b", "s": "a & +auto:orphans"}}},
        "ab",
        "c",
        "ab",
    ),
    "room in the pool": (pooled(9, a=3, b=3, c=3), "ab", "c", ""),
    "two cheap ones before a dear one": (pooled(8, {"a": 1}, a=4, b=2, c=2, d=4), "abc", "d", "bc"),
    "one dear before two that cost more together": (
        pooled(8, {"a": 3, "b": 2, "c": 2}, a=4, b=2, c=2, d=4),
        "abc",
        "d",
        "a",
    ),
    "the fewest": (pooled(8, a=2, b=2, c=4, d=4), "abc", "d", "c"),
    "the first by id, however recent": (pooled(8, a=4, b=4, c=4), "ba", "c", "a"),
    "from each pool": (TWO_POOLS, "abd", "c", "ab"),
    "in no pool": (TWO_POOLS, "ab", "d", ""),
    "a budget within pools": (pooled(9, a=3, b=3, c=3) | {"budget": "8B"}, "ab", "c", "a"),
    "one victim for the pool and the budget": (
        pooled(4, b=4, c=4) | {"budget": "8B"},
        "ab",
        "c",
        "b",
    ),
    "pools that are not in use": ({"models": pooled(9, a=1, b=1)["models"]}, "a", "b", "a"),
}


@pytest.mark.parametrize(("keys", "loaded", "asked", "stopped"), CASES.values(), ids=CASES)
def test_who_must_leave(read, keys, loaded, asked, stopped):
    actions = bench_of(read(**keys), loaded).ask(asked)
    assert "".join(action[-1] for action in actions if action.startswith("stop")) == stopped


def test_a_model_that_was_loaded_unasked_leaves_a_pool_first(read):
    bench = bench_of(read(**pooled(8, {"b": 5}, a=4, b=4, c=4)), "a")
    assert bench.tell(m.PreloadAsked("b")) == ["start b"]
    bench.loaded("b")
    assert bench.scheduler.would_displace("c", None) == []
    assert bench.ask("c") == ["stop b"]


def test_a_model_that_is_waited_for_counts_as_there(read):
    bench = bench_of(read(**pooled(8, a=8, b=6, c=4, d=2)), "a")
    assert bench.ask("b") == ["stop a"]
    displaced = {name: bench.scheduler.would_displace(name, None) for name in "abcd"}
    assert {name: [spec.id for spec in specs] for name, specs in displaced.items()} == {
        "a": ["b"],
        "b": [],
        "c": ["b"],
        "d": [],
    }


AMOUNTS = st.dictionaries(st.sampled_from("xy"), st.integers(1, 6))


@given(st.lists(st.tuples(AMOUNTS, st.integers(0, 3)), max_size=6), AMOUNTS)
def test_no_other_victims_free_a_pool_more_cheaply(running, lacking):
    holders = [Holder(f"m{number}", *holding) for number, holding in enumerate(running)]
    enough = [
        (sum(h.evict_cost for h in some), size, tuple(h.name for h in some))
        for size in range(len(holders) + 1)
        for some in itertools.combinations(holders, size)
        if all(sum(h.amounts.get(pool, 0) for h in some) >= n for pool, n in lacking.items())
    ]
    assert cheapest_to_evict(holders[::-1], lacking) == (min(enough)[2] if enough else None)


def test_room_is_found_among_too_many_models_to_try_each_choice():
    holders = [Holder(f"m{n:02}", {"gpu": 2**n + 2**30}, 0) for n in range(30)]
    everything = sum(holder.amounts["gpu"] for holder in holders)
    assert len(cheapest_to_evict(holders, {"gpu": everything - 1})) == 30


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
    "no pools": (pooled({}), "there are no pools"),
    "an empty pool": (pooled(0), "pools.gpu: 0 is too small"),
    "an unknown pool": (pooled(8, a={"gpus": 1}), 'no pool "gpus". Did you mean "gpu"?'),
    "more than the pool": (pooled(8, a=9), "capacities.gpu: 9 is more than the pool's 8"),
    "a fraction": (pooled(8, a=1.5), "is not a whole number"),
    "a negative cost": (pooled(8, {"a": -1}), "evict_cost: -1 is too small"),
    "a pool outside `pools`": (
        {"routing": {"router": {"use": "capacity", "settings": {"capacity": {"gpu": 8}}}}},
        "capacity.gpu: there is no such setting",
    ),
    "pools and groups": (pooled(8) | {"groups": TOGETHER}, "pools replace `groups`"),
    "spillover beyond a pool": (pooled(8, a=5, b=4) | selector("spillover", "ab"), "take 9 of"),
    "a target twice": (selector("fit", "aba"), 'targets.2: "a" is already a target'),
    "fitting a peer's model": (
        selector("fit", ["far/m"]) | {"peers": {"far": {"proxy": "http://127.0.0.1:1"}}},
        "`fit` can't tell",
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
