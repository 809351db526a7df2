"""swapper engine install, and swapper doctor."""

import json
import os
import platform
import socket

import pytest

from swapper.engines.llama.install.releases import Asset, choose
from swapper.errors import CommandError
from swapper.system.hardware import Hardware
from tests.support.hub import REPOSITORY
from tests.support.newcomer import archive, engine_script
from tests.support.servers import fake, llama

SYSTEM = "macos" if platform.system() == "Darwin" else "ubuntu"
ARCH = "x64" if platform.machine() == "x86_64" else "arm64"
CPU, CUDA = (f"llama-b100-bin-{SYSTEM}{kind}-{ARCH}.tar.gz" for kind in ("", "-cuda-12.8"))
NO_ENGINE = {"PATH": "/nowhere"}
BUILDS = (
    "ubuntu-x64 ubuntu-arm64 ubuntu-cuda-12.8-x64 ubuntu-cuda-13.5-x64 ubuntu-cuda-13.5-arm64 "
    "ubuntu-vulkan-x64 ubuntu-vulkan-arm64 ubuntu-rocm-10.0-x64 ubuntu-sycl-fp16-x64 ubuntu-s390x "
    "ubuntu-openvino-2026.4.1-x64 macos-arm64 macos-x64 android-arm64"
)


@pytest.mark.parametrize(
    ("machine", "asked", "expected"),
    [
        (("Linux", "x64"), None, "ubuntu-x64"),
        (("Linux", "x64", ("cuda0",), (13, 0), (8, 9)), None, "ubuntu-cuda-13.5-x64"),
        (("Linux", "x64", ("cuda0",), (13, 0), (6, 1)), None, "ubuntu-cuda-12.8-x64"),
        (("Linux", "x64", ("cuda0",), (12, 4), (8, 6)), None, "ubuntu-cuda-12.8-x64"),
        (("Linux", "x64", ("cuda0",), (11, 8), (8, 6)), None, "ubuntu-vulkan-x64"),
        (("Linux", "arm64", ("cuda0",), (13, 0), (12, 1)), None, "ubuntu-cuda-13.5-arm64"),
        (("Linux", "x64", ("rocm0",)), None, "ubuntu-vulkan-x64"),
        (("Linux", "x64", ("rocm0",)), "rocm", "ubuntu-rocm-10.0-x64"),
        (("Darwin", "arm64"), None, "macos-arm64"),
    ],
)
def test_the_build_that_suits_a_machine(machine, asked, expected):
    assets = [Asset(f"llama-b1-bin-{name}.tar.gz", 1, "") for name in BUILDS.split()]
    assert choose(assets, Hardware(*machine), asked).name == f"llama-b1-bin-{expected}"
    with pytest.raises(CommandError, match=r"has no opencl build .* It has: "):
        choose(assets, Hardware(*machine), "opencl")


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


@pytest.mark.skipif(SYSTEM != "ubuntu", reason="there is no CUDA build")
def test_a_gpu_gets_its_build_with_the_libraries_beside_it(newcomer, gpus):
    needs_library = b'#!/bin/sh\ntest -e "${0%/*}/libcudart.so.12"\n'
    newcomer.hub.assets |= {
        CPU: b"",
        CUDA: archive("llama-b100", {"llama-server": needs_library}),
        f"cudart-{CUDA}": archive("cudart", {"libcudart.so.12": b""}),
    }
    run = newcomer.cli("engine", "install", **gpus(24000))
    assert (run.returncode, "for cuda. GPUs: cuda0" in run.stderr) == (0, True), run.stderr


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
