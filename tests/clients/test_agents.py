"""Real coding agents, set up by `swapper connect` alone, on llama.cpp's copies of Qwen's templates.

The model is scripted, as no model that is small enough for a test calls a tool reliably.
"""

import os
import shutil
import subprocess

import pytest

from tests.support import scripted
from tests.support.reading import Reader
from tests.support.servers import MODELS, ROOT, free_port, wait_until
from tests.support.texts import prose

PROGRAMS = ROOT / ".local/agents/node_modules/.bin"
COMMAND = "cat note.txt"
NOTE = "The key is under the mat."
LONG_NOTE = 3000  # characters, each of which is a token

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


def set_up(serve, tmp_path, agent, write_model, note=NOTE, **config):
    """Returns swapper, and a function that runs a turn by its number and gives its requests."""
    call, settings, turns = AGENTS[agent]
    models, project = tmp_path / "models", tmp_path / "project"
    for folder in (models, project, tmp_path / ".codex"):
        folder.mkdir()
    write_model(models / "coder.gguf", *call)
    shutil.copy(MODELS / "tiny-a.gguf", models / "other.gguf")
    (project / "note.txt").write_text(note)
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    swapper = serve(
        {"coder": {"context": "128k"}},  # a token of this model is one character
        groups={"one at a time": {"members": ["coder", "other"]}},
        args=["serve", models, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"],
        apiKeys=["a-key"],
        key="a-key",
        **config,
    )
    (tmp_path / settings).write_text(swapper.cli("connect", agent).stdout)
    env = {"HOME": str(tmp_path), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    # Whatever an agent tries to fetch from elsewhere goes to a closed port.
    env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{free_port()}")
    env["NO_PROXY"] = "127.0.0.1"

    def turn(number):
        before = swapper.status()["totals"]["requests"]
        options = {"cwd": project, "env": env | {"SWAPPER_API_KEY": "a-key"}, "input": ""}
        run = subprocess.run(turns[number], shell=True, capture_output=True, text=True, **options)
        said = run.stdout + run.stderr
        assert (run.returncode, NOTE in said, "Done." in said) == (0, True, True), said
        wait_until(lambda: not swapper.status()["running"])
        return swapper.http.get("/api/requests").json()["requests"][before:]

    return swapper, turn


@pytest.mark.timeout(900)
@pytest.mark.parametrize("write_model", [scripted.qwen_2_5, scripted.qwen_3_5])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_call_and_reuse_after_a_swap(serve, tmp_path, agent, write_model):
    swapper, turn = set_up(serve, tmp_path, agent, write_model)
    first = turn(0)
    swapper.chat("other")
    second = turn(1)
    assert {(request["model"], request["error"]) for request in first + second} == {("coder", None)}
    assert swapper.loads() == 3
    reused, evaluated = second[0]["tokens_reused"], second[0]["tokens_evaluated"]
    print(f"After the swap: {reused} reused, {evaluated} evaluated")
    assert (second[0]["cache"], reused > 20 * evaluated) == ("restored", True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("agent", AGENTS)
def test_the_turn_after_a_tool_loop_finds_it_evaluated(serve, tmp_path, agent):
    note = f"{NOTE} {prose('note', LONG_NOTE)}"
    evaluated = {}
    for ahead in (False, True):
        (folder := tmp_path / str(ahead)).mkdir()
        swapper, turn = set_up(serve, folder, agent, scripted.qwen_3_5, note, ahead=ahead)
        reader = Reader(swapper)
        turn(0)
        if ahead:
            reader.wait()
        evaluated[ahead] = turn(1)[0]["tokens_evaluated"]
    print(f"After the loop: {evaluated[True]} evaluated, and {evaluated[False]} with ahead: false")
    assert evaluated[False] > LONG_NOTE > 10 * evaluated[True]
