"""Real Aider in architect mode, on the two demo models with room for one."""

import json
import os
import subprocess

import pytest
import yaml

from tests.support.servers import MODELS, ROOT

AIDER = ROOT / ".local/aider/bin/aider"
REQUESTS = ["Add a docstring to greet.", "Rename greet to hello.", "Make it return the text."]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("provider", ["openai", "ollama_chat"])
def test_three_turns_with_no_retry_and_with_reuse_after_each_swap(serve, tmp_path, provider):
    demo = (ROOT / "configs/demo.yaml").read_text().replace(".local/models", str(MODELS))
    config = yaml.safe_load(demo.replace("-n 1024", "-n 48"))
    # Models this small don't stop by themselves, and Aider gives up on a reply that hits its limit.
    for model in config["models"].values():
        model["filters"] = {"setParams": {"grammar": 'root ::= [A-Za-z ]{20,60} "."'}}
    swapper = serve(**config, logFormat="json")

    project = tmp_path / "project"
    project.mkdir()
    (project / "greet.py").write_text('def greet(name):\n    print("Hello", name)\n')
    names = [f"{provider}/architect", f"{provider}/editor"]
    recipe = swapper.cli("connect", "aider", "--model", "architect", "--editor", "editor").stdout
    if provider == "ollama_chat":  # as Aider's own manual sets it up
        roles = f"--model {names[0]} --editor-model {names[1]} --weak-model {names[1]}"
        known = {name: {"max_input_tokens": 8192, "litellm_provider": provider} for name in names}
        (project / "known.json").write_text(json.dumps(known))  # or it asks GitHub
        roles += " --model-metadata-file known.json"
        recipe = f'OLLAMA_API_BASE={swapper.url} aider --architect {roles} "$@"'
    settings = {"edit_format": "whole"}
    (project / "settings.yml").write_text(
        json.dumps([{"name": name, **settings} for name in names])
    )
    run = subprocess.run(
        [
            *("sh", "-c", f'PATH="{AIDER.parent}:$PATH"\n{recipe}', "aider", "greet.py"),
            *("--model-settings-file", "settings.yml", "--no-git", "--yes-always", "--no-pretty"),
            *("--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-fancy-input"),
            *("--no-detect-urls", "--no-suggest-shell-commands"),
        ],
        input="\n".join([*REQUESTS, "/exit", ""]),
        cwd=project,
        env={**os.environ, "HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert not any(word in run.stdout.lower() for word in ("retrying", "error", "reset")), (
        run.stdout
    )

    events = map(json.loads, swapper.log.splitlines())
    calls = [event for event in events if event["kind"] == "request"]
    for call in calls:
        print(
            call["model"], call["tokens_reused"], "reused,", call["tokens_evaluated"], "evaluated"
        )
    assert [(call["model"], call["status"], call["error"]) for call in calls] == [
        (model, 200, None) for model in ("architect", "editor") * 3
    ]
    assert swapper.loads() == 6
    assert all(call["tokens_reused"] > 100 for call in calls[2:])
