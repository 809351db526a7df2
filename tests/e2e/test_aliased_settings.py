"""Settings that a config has under a found model's alias."""

import json
import shutil

import pytest
import yaml

from tests.support.servers import MODELS, llama, run_cli

GROUPS = {"pair": {"members": ["one", "Two"], "swap": False}}
MATRIX = {"vars": {"a": "one"}, "evict_costs": {"one": 5}, "sets": {"x": "a & Two", "y": "one"}}
SETTINGS = {"one": {"context": 512, "ttl": 7}}
# The config, and the ids with which it is served. The first has those settings.
CASES = {
    "alone": ({"models": SETTINGS}, ["One", "Two"]),
    "in a group": ({"models": SETTINGS, "groups": GROUPS}, ["One", "Two"]),
    "in a matrix": ({"models": SETTINGS, "matrix": MATRIX}, ["One", "Two"]),
    "under routing": (
        {"models": SETTINGS, "routing": {"router": {"settings": {"groups": GROUPS}}}},
        ["One", "Two"],
    ),
    "with its id as an alias": (
        {"models": {"one": SETTINGS["one"] | {"aliases": ["One"]}}},
        ["One", "Two"],
    ),
    "when the id is another's": ({"models": SETTINGS | {"One": llama()}}, ["one", "One", "Two"]),
}


@pytest.fixture
def check(tmp_path):
    for name in ("One", "Two"):
        shutil.copy(MODELS / "tiny-a.gguf", tmp_path / f"{name}.gguf")

    def run(config):
        (tmp_path / "settings.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        words = ["config", "check", tmp_path, "--config", "settings.yaml", "--json"]
        return json.loads(run_cli(*words, cwd=tmp_path).stdout)

    return run


@pytest.mark.parametrize(("config", "ids"), CASES.values(), ids=CASES)
def test_they_apply_and_leave_the_id_alone(check, config, ids):
    result = check(config)
    assert (list(result["models"]), result["warnings"]) == (ids, [])
    model = result["models"][ids[0]]
    assert ("512" in model["argv"], model["ttl"]) == (True, 7)
    assert ("one" in [ids[0], *model["aliases"]], ids[0] in model["aliases"]) == (True, False)


def test_a_mistake_in_them_is_reported_at_its_line(check):
    result = check({"models": {"Two": {"aliases": ["x"]}, "one": {"aliases": ["x"]}}})
    assert result["errors"][0].startswith("settings.yaml:6: ")
