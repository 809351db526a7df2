"""The real `ollama` command: as a client of swapper, and as the maker of a store."""

import os
import subprocess

from tests.support.hub import REPOSITORY
from tests.support.servers import MODELS, ROOT, Bare, system, user

OLLAMA = ROOT / ".local/bin/ollama"


def ollama(newcomer, host, *words):
    env = os.environ | newcomer.env | {"OLLAMA_HOST": host, "OLLAMA_NOHISTORY": "1"}
    run = subprocess.run([OLLAMA, *words], env=env, input="", capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_it_pulls_lists_shows_runs_stops_and_removes(serve, newcomer):
    swapper, name = newcomer.serve(serve, ollama={"listen": "127.0.0.1:0"}), f"{REPOSITORY}:Q8_0"
    port = swapper.wait_for_log(r"API is on port (\d+)")[1]
    for host in (f"127.0.0.1:{port}", swapper.url, f"{swapper.url}/ollama"):
        ollama(newcomer, host, "pull", f"hf.co/{name}")
        assert name in ollama(newcomer, host, "list")
        assert "context length      8192" in ollama(newcomer, host, "show", name)
        assert ollama(newcomer, host, "run", name, "Hello").strip()
        assert "100% CPU" in ollama(newcomer, host, "ps")
        ollama(newcomer, host, "stop", name)
        assert name not in ollama(newcomer, host, "ps")
        ollama(newcomer, host, "rm", name)
        assert name not in ollama(newcomer, host, "list")
    assert ollama(newcomer, host, "run", f"hf.co/{REPOSITORY}", "It pulls by itself").strip()


def test_what_ollama_create_has_made_is_served_in_place(serve, bare, newcomer):
    settings = 'SYSTEM "You are a pirate."\nPARAMETER temperature 0\nPARAMETER num_ctx 1024'
    recipe = newcomer.put("Modelfile", f"FROM {MODELS / 'smollm2-135m.gguf'}\n{settings}".encode())
    command = f"env OLLAMA_HOST=127.0.0.1:${{PORT}} OLLAMA_NO_CLOUD=1 {OLLAMA} serve"
    real = Bare(command, newcomer.env, health="/").ready()
    try:
        ollama(newcomer, real.url, "create", "pirate:135m", "--file", recipe)
    finally:
        real.stop()
    swapper = newcomer.serve(serve)
    expected = bare("smollm2-135m").chat("a", [system("You are a pirate."), user("Who are you?")])
    assert swapper.chat("pirate:135m", "Who are you?", temperature=None).text == expected.text
    assert (
        f"-m {newcomer.ollama}/blobs/sha256-"
        in swapper.http.get("/running").json()["running"][0]["cmd"]
    )
    assert swapper.model("pirate:135m")["context"] == 1024
    swapper.unload()
    assert swapper.chat("pirate:135m", "Who are you?").cache == "restored"
