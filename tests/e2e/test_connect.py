"""swapper connect CLIENT. tests/clients runs the clients with what it prints."""

import json
import os
import re
import subprocess
import tomllib
from itertools import pairwise

import pytest
import yaml

from swapper.cli.recipes import RECIPES
from tests.support.servers import ROOT, fake, free_port, llama, run_cli

ODD = 'it\'s "$(odd)" é'
MODELS = {
    "embedder": llama(flags="--embeddings -c 8192"),
    "small": llama(flags="-c 1024", aliases=["s"]),
    ODD: llama(flags="-c 4096"),
    "hidden": llama(flags="-c 8192", unlisted=True),
    "unknown": fake(),
}


def after_running(script, tmp_path):
    """The variables and the arguments of `aider` that a shell makes of it."""
    show = 'aider() { printf "ARG%s\\n" "$@"; }'
    env = {"PATH": os.environ["PATH"], "SWAPPER_API_KEY": "from the environment"}
    run = subprocess.run(
        ["sh", "-c", f"{show}\n{script}env"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        check=True,
    )
    lines = run.stdout.splitlines()
    words = [line[3:] for line in lines if line.startswith("ARG")]
    return dict(line.split("=", 1) for line in lines if "=" in line) | dict(pairwise(words))


def test_each_client_gets_the_address_the_models_and_their_contexts(serve, tmp_path):
    swapper = serve(MODELS, apiKeys=["the-key"], key="the-key")
    runs = {client: swapper.cli("connect", client) for client in RECIPES}
    texts, base_url = {client: run.stdout for client, run in runs.items()}, f"{swapper.url}/v1"
    assert {run.returncode for run in runs.values()} == {0}
    assert not any("the-key" in run.stdout + run.stderr for run in runs.values())
    assert "has a context of 4096, which this client soon fills" in runs["codex"].stderr
    assert swapper.loads() == 0

    codex = tomllib.loads(texts["codex"])
    assert (codex["model"], codex["model_context_window"]) == (ODD, 4096)
    assert codex["model_providers"]["swapper"]["base_url"] == base_url

    opencode = json.loads(texts["opencode"])
    models = opencode["provider"]["swapper"]["models"]
    assert list(models) == [ODD, "small", "unknown", f"warm:{ODD}"]
    assert models["small"] == {"limit": {"context": 1024, "output": 256}}

    roles = {
        model["model"]: model["roles"][0] for model in yaml.safe_load(texts["continue"])["models"]
    }
    assert roles == {ODD: "chat", "small": "chat", "unknown": "chat", "embedder": "embed"}

    claude = after_running(texts["claude-code"], tmp_path)
    assert (claude["ANTHROPIC_BASE_URL"], claude["ANTHROPIC_MODEL"]) == (swapper.url, ODD)
    assert claude["ANTHROPIC_AUTH_TOKEN"] == "from the environment"
    assert after_running(texts["open-webui"], tmp_path)["OPENAI_API_BASE_URL"] == base_url
    aider = after_running(texts["aider"], tmp_path)
    known = json.loads((tmp_path / aider["--model-metadata-file"]).read_text())
    assert known[aider["--model"]]["max_input_tokens"] == 4096

    swapper.chat("small")
    for side in (
        opencode["small_model"],
        aider["--weak-model"],
        f"/{claude['ANTHROPIC_DEFAULT_HAIKU_MODEL']}",
    ):
        assert swapper.chat(side.partition("/")[2]).headers["x-swapper-model"] == "small"


def test_the_model_can_be_chosen_and_a_mistake_is_explained(serve):
    swapper = serve(MODELS, defaultModel="s")

    def codex(*words):
        run = swapper.cli("connect", "codex", *words)
        return tomllib.loads(run.stdout).get("model"), run.stderr

    assert [codex()[0], codex("--model", "s")[0]] == ["small", "s"]
    assert "is not known" in codex("--model", "unknown")[1]
    assert 'no chat model "embedder"' in codex("--model", "embedder")[1]
    assert "claude-code" in swapper.cli("connect", "cursor").stderr
    swapper.stop()
    assert codex()[0] == "small"  # from the config


@pytest.mark.parametrize("client", RECIPES)
def test_the_manual_shows_what_it_prints(client):
    page, nowhere = (ROOT / "docs/clients.md").read_text(), f"127.0.0.1:{free_port()}"
    command, shown = re.search(
        rf"`swapper (connect {client}[^`]*)` prints.*?```\w+\n(.*?)```", page, re.S
    ).groups()
    words = [*command.split(), "--config", ROOT / "configs/coding.yaml", "--url", nowhere]
    assert run_cli(*words).stdout.replace(nowhere, "127.0.0.1:8080") == shown
