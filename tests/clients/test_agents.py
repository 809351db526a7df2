"""Real coding agents, set up by `swapper connect` alone, on llama.cpp's copies of Qwen's templates.

The model is scripted, as no model that is small enough for a test calls a tool reliably.
"""

import os
import shutil
import subprocess

import pytest

from tests.support import scripted
from tests.support.servers import MODELS, ROOT, free_port, wait_until

PROGRAMS = ROOT / ".local/agents/node_modules/.bin"
COMMAND = "cat note.txt"
NOTE = "The key is under the mat."

AGENTS = {  # its tool, where the settings go, and the commands for a first and a second turn
    "opencode": (
        ("bash", {"command": COMMAND}),
        "project/opencode.json",
        ("opencode run Look", "opencode run --continue Again"),
    ),
    "codex": (
        ("exec_command", {"cmd": COMMAND}),
        ".codex/config.toml",
        ("codex exec Look", "codex exec resume --last Again"),
    ),
    "claude-code": (
        ("Bash", {"command": COMMAND}),
        "settings.sh",
        tuple(
            f". ~/settings.sh; claude --verbose --output-format stream-json {words}"
            for words in ("-p Look", "--continue -p Again")
        ),
    ),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("write_model", [scripted.qwen_2_5, scripted.qwen_3_5])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_call_and_reuse_after_a_swap(serve, tmp_path, agent, write_model):
    call, settings, turns = AGENTS[agent]
    models, project = tmp_path / "models", tmp_path / "project"
    for folder in (models, project, tmp_path / ".codex"):
        folder.mkdir()
    write_model(models / "coder.gguf", *call)
    shutil.copy(MODELS / "tiny-a.gguf", models / "other.gguf")
    (project / "note.txt").write_text(NOTE)
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    swapper = serve(
        {"coder": {"context": "128k"}},  # a token of this model is one character
        groups={"one at a time": {"members": ["coder", "other"]}},
        args=["serve", models, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"],
        apiKeys=["a-key"],
        key="a-key",
    )
    (tmp_path / settings).write_text(swapper.cli("connect", agent).stdout)
    env = {"HOME": str(tmp_path), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    # Whatever an agent tries to fetch from elsewhere goes to a closed port.
    env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{free_port()}")
    env["NO_PROXY"] = "127.0.0.1"

    def turn(command):
        before = swapper.status()["totals"]["requests"]
        options = {"cwd": project, "env": env | {"SWAPPER_API_KEY": "a-key"}, "input": ""}
        run = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
        said = run.stdout + run.stderr
        assert (run.returncode, NOTE in said, "Done." in said) == (0, True, True), said
        wait_until(lambda: not swapper.status()["running"])
        return swapper.http.get("/api/requests").json()["requests"][before:]

    first = turn(turns[0])
    swapper.chat("other")
    second = turn(turns[1])
    assert {(request["model"], request["error"]) for request in first + second} == {("coder", None)}
    assert swapper.loads() == 3
    reused, evaluated = second[0]["tokens_reused"], second[0]["tokens_evaluated"]
    print(f"After the swap: {reused} reused, {evaluated} evaluated")
    assert (second[0]["cache"], reused > 20 * evaluated) == ("restored", True)
