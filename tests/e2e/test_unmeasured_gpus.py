"""A Mac's memory, Intel's GPUs, and models that leave a GPU idle."""

import os

import pytest

from tests.support.fake_machines import GIB, mac, with_drivers
from tests.support.releases import files_of, listed
from tests.support.servers import fake, llama

MIB = 1 << 20
M4 = listed("MTL0", "Apple M4", 18186) + "\n" + listed("BLAS", "Accelerate", 0)
IRIS = listed("Vulkan0", "Intel(R) Iris(R) Xe Graphics (ADL GT2)", 16000)
ARC = listed("Vulkan1", "Intel(R) Arc(tm) A770 Graphics (DG2)", 1000)


@pytest.fixture
def engine(tmp_path):
    """Gives the variables with which one of llama.cpp's builds is on PATH."""

    def install(kind):
        (folder := tmp_path / "engine").mkdir()
        for name, content in files_of(kind).items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(0o755)
        return {
            "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "FAKE_LIBRARIES": "libvulkan.so.1",
            "FAKE_ASKED": str(tmp_path / "asked"),
        }

    return install


def test_a_mac_under_no_pressure_has_room_for_a_model(serve, engine):
    env = engine("macos-arm64") | mac() | {"FAKE_METAL": M4}
    swapper = serve({"a": fake(vram="5GiB"), "b": llama()}, budget="auto", env=env)
    assert [swapper.post(name).status_code for name in "ba"] == [200, 200]
    assert (swapper.states(), swapper.model("b")["degraded"]) == (dict.fromkeys("ab", "ready"), "")
    # Less the reserve, what is wired, and half of what other programs have in RAM.
    assert swapper.status()["memory"]["host"]["budget"] == pytest.approx(14.6 * GIB, rel=0.01)


def test_a_macs_budget_is_within_metals_working_set(newcomer, engine, tmp_path):
    def budget(working_set, **env):
        metal = listed("MTL0", "Apple M4", working_set)
        return newcomer.cli("models", "plan", **env, FAKE_METAL=metal).stdout.partition("\n")[0]

    newcomer.put("swapper.yaml", b"budget: auto\nmodels: {a: {cmd: 'true ${PORT}', vram: 1GiB}}")
    idle = {"wired": 1, "vm.page_pageable_internal_count": 0}
    assert budget(0, **mac(**idle), PATH="/nowhere") == "Budget: host 15.0 GiB"
    newcomer.env |= engine("macos-arm64")
    assert budget(18432, **mac(**idle)) == "Budget: host 17.0 GiB"
    assert budget(18432, **mac(**idle)) == "Budget: host 17.0 GiB"
    assert (tmp_path / "asked").read_text() == "asked\n"  # as asking takes long
    raised = mac(**idle, **{"iogpu.wired_limit_mb": 20480})
    assert budget(20480, **raised) == "Budget: host 19.0 GiB"


def test_an_intel_card_is_a_device_and_its_integrated_gpu_is_not(serve, engine, tmp_path):
    env = with_drivers(tmp_path / "sys", {"0000:00:02.0": "i915", "0000:03:00.0": "xe"})
    env |= engine("ubuntu-vulkan-x64") | {"FAKE_VULKAN": f"{IRIS}\n{ARC}"}
    models = {name: llama(f"tiny-{name}", "-ngl 99") for name in "ab"}
    swapper = serve(models, budget={"vulkan1": "600MiB"}, env=env)
    memory = swapper.status()["memory"]
    assert (memory.keys(), memory["vulkan1"]["total"]) == ({"vulkan1", "host"}, 1000 * MIB)
    for name in "aba":  # each counts for over 400 MiB there, also once it has run
        swapper.chat(name)
        assert [n for n, state in swapper.states().items() if state == "ready"] == [name]
    assert swapper.model("a")["memory_source"] == "estimated"


def test_a_model_on_the_cpu_beside_an_idle_gpu_says_so(serve, gpus):
    models = {
        "meant": llama(flags="-ngl 0"),
        "hidden": llama() | {"env": ["CUDA_VISIBLE_DEVICES="]},
        "on the gpu": fake("--slots 1 --vram 1000"),
        "a": llama(),
    }
    swapper = serve(models, env=gpus(24000) | {"GGML_BACKEND_PATH": "libcuda.so.absent"})
    for name in models:
        swapper.chat(name)
    swapper.wait_for_log('"a" runs degraded: it runs on the CPU, as .* does not see cuda0: ')
    degraded = {name: why for name in models if (why := swapper.model(name)["degraded"])}
    assert degraded.keys() == {"a"}
    assert "libcuda.so.absent is missing" in degraded["a"]


def test_a_server_that_cannot_be_asked_is_judged_by_what_it_holds(serve, gpus):
    swapper = serve({"a": fake("--slots 1 --hold 260")}, env=gpus(24000))
    swapper.chat("a")
    swapper.wait_for_log('"a" runs degraded: it holds no memory on the GPU')
