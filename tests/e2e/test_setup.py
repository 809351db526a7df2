"""swapper engine install, and swapper doctor."""

import json
import os
import platform
import socket

import pytest

from tests.support.hub import REPOSITORY
from tests.support.newcomer import archive, engine_script
from tests.support.servers import fake, llama

SYSTEM = "macos" if platform.system() == "Darwin" else "ubuntu"
ARCH = "x64" if platform.machine() == "x86_64" else "arm64"
CPU = f"llama-b100-bin-{SYSTEM}-{ARCH}.tar.gz"
NO_ENGINE = {"PATH": "/nowhere"}


def test_run_offers_an_engine_and_never_fetches_one_unasked(newcomer):
    newcomer.hub.assets[CPU] = archive("llama-b100", {"llama-server": engine_script()})
    refused = newcomer.cli("run", REPOSITORY, "Hi", **NO_ENGINE)
    assert ("swapper engine install" in refused.stderr, newcomer.hub.downloads) == (True, [])
    run = newcomer.cli("run", REPOSITORY, "Hi", "--yes", **NO_ENGINE)
    assert (run.returncode, len(run.stdout)) == (0, 9), run.stderr
    assert "installed already" in newcomer.cli("engine", "install", **NO_ENGINE).stderr
    assert "is used in its place" in newcomer.cli("engine", "install").stderr


def test_a_running_server_uses_the_engine_wherever_a_command_names_it(serve, newcomer):
    newcomer.hub.assets[CPU] = archive("llama-b100", {"llama-server": engine_script()})
    newcomer.env |= NO_ENGINE
    swapper = newcomer.serve(serve, {"a": llama()})
    assert "swapper engine install" in swapper.post("a").json()["error"]["message"]
    newcomer.cli("engine", "install").check_returncode()
    assert swapper.chat("a").text


@pytest.mark.parametrize(
    ("files", "is_swapped", "words"),
    [
        ({"llama-server": b"#!/bin/sh\n"}, True, "does not match its digest"),
        (
            {"llama-server": b"#!/bin/sh\necho no libgomp >&2; exit 1"},
            False,
            "not installed: no libgomp",
        ),
        ({"../../../outside": b""}, False, "Can't install"),
    ],
)
def test_a_bad_build_is_not_installed(newcomer, files, is_swapped, words):
    newcomer.hub.assets[CPU] = data = archive("llama-b100", files)
    newcomer.hub.wrong = {CPU: data[:-1] + b"x"} if is_swapped else {}
    run = newcomer.cli("engine", "install")
    assert (run.returncode, words in run.stderr) == (1, True), run.stderr
    assert [p for p in newcomer.home.rglob("*") if p.is_file() and p.suffix != ".part"] == []


def problems(newcomer, **env):
    run = newcomer.cli("doctor", "--json", **env)
    report = json.loads(run.stdout)
    found = [finding for finding in report["findings"] if finding["status"] == "problem"]
    assert (run.returncode, report["ok"]) == (int(bool(found)), not found)
    assert all(finding["fix"] for finding in found)
    return {finding["check"]: finding["message"] for finding in found}


def test_the_doctor_finds_each_problem_and_none_where_there_is_none(serve, newcomer, gpus):
    assert problems(newcomer) == {}
    assert problems(newcomer, **NO_ENGINE) == {"engine": "llama-server is not installed."}
    assert "sees cuda0, but llama-server sees no GPU" in problems(newcomer, **gpus(24000))["gpu"]
    assert [*problems(newcomer, HF_HOME=os.devnull)] == ["folder"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = newcomer.put("swapper.yaml", b"ollama: {listen: %d}" % taken.getsockname()[1])
        assert "already in use" in problems(newcomer)["port"]
    config.write_text("models: {a: {cmd: 'llama-server --port ${PORT} -m /gone.gguf'}}")
    assert "does not exist" in problems(newcomer)["config"]
    config.write_text("budget: lots")
    assert "swapper.yaml:1" in problems(newcomer)["config"]
    config.unlink()
    newcomer.serve(serve, {"a": fake()})
    assert "Nothing needs fixing" in newcomer.cli("doctor").stdout
