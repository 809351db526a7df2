"""GPU memory, against a fake at NVML's own interface."""

import os
import subprocess

import pytest

from tests.support.builds import script
from tests.support.nvml import fake_gpus
from tests.support.servers import FAKE, MODELS, fake, wait_until

MIB = 1 << 20
ATTRIBUTIONS = ["exact", "not available", "no permission", "host pids"]


def ready(swapper):
    return {name for name, state in swapper.states().items() if state == "ready"}


@pytest.mark.parametrize("attribution", ATTRIBUTIONS)
def test_models_on_different_gpus_do_not_evict_each_other(serve, gpus, attribution):
    models = {"a": fake("--vram 6000,0"), "b": fake("--vram 0,6000"), "c": fake("--vram 5000,0")}
    swapper = serve(models, budget="auto", env=gpus(10000, 10000, attribution=attribution))
    for name in "abc":  # each runs alone once, and is measured
        swapper.chat(name)
        assert ready(swapper) == {name}
    assert swapper.model("b")["memory"].keys() == {"cuda1", "host"}
    assert swapper.model("b")["memory"]["cuda1"] == 6000 * MIB
    swapper.chat("b")
    assert ready(swapper) == {"b", "c"}
    swapper.chat("a")
    assert ready(swapper) == {"a", "b"}


def test_a_declared_size_goes_to_the_visible_gpu(serve, gpus):
    models = {
        name: fake(vram="6GiB", env=[f"CUDA_VISIBLE_DEVICES={visible}"])
        for name, visible in (("a", "0"), ("b", "GPU-1000"))
    }
    swapper = serve(models, budget="8GiB", env=gpus(10000, 10000))
    swapper.chat("a")
    swapper.chat("b")
    assert (ready(swapper), swapper.model("b")["memory"]) == ({"a", "b"}, {"cuda1": 6 << 30})


@pytest.mark.parametrize("attribution", ATTRIBUTIONS)
def test_auto_leaves_what_another_program_holds(serve, gpus, attribution):
    models = {
        name: fake(f"--vram {size}", vram=f"{size}MiB")
        for name, size in (("a", 3000), ("b", 3000), ("big", 7000))
    }
    swapper = serve(models, budget="auto", env=gpus(10000, attribution=attribution))
    swapper.chat("a")
    assert swapper.status()["memory"]["cuda0"]["budget"] == (10000 - 1000 - 100) * MIB
    fake_gpus.allocate([4000], os.getpid())
    swapper.chat("b")
    assert ready(swapper) == {"b"}
    refusal = swapper.post("big")
    assert refusal.status_code == 507
    assert "other programs hold 4100 MiB" in refusal.json()["error"]["message"]
    fake_gpus.allocate([0], os.getpid())
    swapper.chat("big")


@pytest.mark.parametrize("attribution", ["exact", "not available"])
def test_the_next_model_waits_for_memory_that_is_released_late(
    serve, gpus, threads, tmp_path, attribution
):
    models = {name: fake("--vram 8000", vram="8000MiB") for name in "ab"}
    swapper = serve(
        models | {"clock": fake(vram="0", ttl="300ms")},
        budget="auto",
        env=gpus(10000, attribution=attribution),
    )
    swapper.chat("a")
    (tmp_path / "late").touch()
    waiting = threads.submit(swapper.chat, "b")
    wait_until(lambda: not swapper.model_processes())
    swapper.chat("clock")
    swapper.wait_for("clock", state="stopped")
    assert swapper.states() == {"a": "stopping", "b": "stopped", "clock": "stopped"}
    assert swapper.status()["memory"]["cuda0"]["used"] == 8000 * MIB
    (tmp_path / "late").unlink()
    assert waiting.result().text


def test_a_figure_that_was_too_low_is_corrected(serve, gpus):
    models = {name: fake("--vram 6000", vram="2000MiB") for name in "ab"}
    swapper = serve(models, budget="9000MiB", env=gpus(10000))
    for name in "abab":
        swapper.chat(name)
        assert ready(swapper) == {name}
    assert swapper.log.count("ran out of memory while loading") == 1


def test_a_figure_that_only_running_out_has_corrected_survives_a_restart(serve, gpus):
    models = {name: fake("--vram 4000", vram="4000MiB") for name in "ab"}
    swapper = serve(models, budget="9000MiB", env=gpus(7000))
    for has_learned in (False, True):
        swapper.chat("a")
        swapper.chat("b")
        assert ("ran out of memory" in swapper.log) != has_learned
        swapper.restart()


def llama_on_a_fake_gpu(folder):
    """The real server, after taking 50 MiB of the fake GPU for each layer that it is asked to."""
    program = folder / "llama-server"
    program.write_text("""#!/bin/sh
        layers=$(echo "-ngl 17 $*" | sed 's/.*-ngl \\([0-9]*\\).*/\\1/')
        python -c "import fake_gpus; exit(not fake_gpus.allocate([$layers * 50 + $EXTRA], $$))" ||
            { echo 'cudaMalloc failed: out of memory'; exit 1; }
        exec llama-server "$@"
    """)
    program.chmod(0o755)
    return f"{program} --port ${{PORT}} -m {MODELS / 'tiny-wide.gguf'} -c 3072 -t 1 -ngl 17"


@pytest.mark.parametrize("extra", [400, 700], ids=["as estimated", "more than estimated"])
def test_a_model_too_large_for_the_gpu(serve, gpus, tmp_path, extra):
    model = {"cmd": llama_on_a_fake_gpu(tmp_path), "env": [f"EXTRA={extra}"]}
    models = {"strict": model, "lenient": model | {"cpuFallback": True}}
    swapper = serve(models, budget="auto", env=gpus(1200))
    refusal = swapper.post("strict")
    assert refusal.status_code == 507
    assert "(-c 2048)" in refusal.text
    assert "of its 17 layers on the GPU (-ngl 12)" in refusal.text
    swapper.chat("lenient", max_tokens=1)
    layers = 12 if extra == 400 else 9
    assert f"lenient runs degraded: only {layers} of its 17" in swapper.cli("models", "list").stdout


SPARKS = {
    "no figure": {"attribution": "unified"},
    "zero": {"reported": 0},
    "all of RAM": {"name": "NVIDIA GB10", "reported": 122_572},
}


@pytest.mark.parametrize("driver", SPARKS.values(), ids=SPARKS)
def test_buffers_on_a_gpu_that_shares_the_hosts_memory_count_there(serve, gpus, driver):
    models = {name: fake("--vram 600") for name in "ab"}
    swapper = serve(models, budget={"host": "1000MiB"}, env=gpus(10000, **driver))
    for name in "aba":
        swapper.chat(name)
        assert ready(swapper) == {name}
    assert list(swapper.status()["memory"]) == ["host"]
    assert 600 * MIB < swapper.model("a")["memory"].pop("host") < 700 * MIB
    assert list(swapper.model("a")["memory"]) == ["host"]


def test_each_mig_instance_is_a_device(serve, gpus):
    models = {
        "first": fake("--vram 6000,0", vram="6000MiB"),
        "second": fake("--vram 0,3000", vram="3000MiB", env=["CUDA_VISIBLE_DEVICES=MIG-1000"]),
    }
    swapper = serve(models, budget="auto", env=gpus(10000, 5000, mig=True))
    assert swapper.model("second")["memory"] == {"cuda0-mig1": 3000 * MIB}
    assert swapper.model("first")["memory"] == {"cuda0-mig0": 6000 * MIB}
    assert swapper.status()["memory"]["cuda0-mig1"]["total"] == 5000 * MIB


def test_a_declared_size_moves_to_the_gpu_that_cuda_has_really_chosen(serve, gpus):
    models = {"a": fake("--vram 0,6000", vram="6000MiB", env=["CUDA_VISIBLE_DEVICES=0"])}
    swapper = serve(models, budget="auto", env=gpus(8000, 24000))
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in swapper.log
    swapper.chat("a")
    assert swapper.model("a")["memory"] == {"cuda1": 6000 * MIB}


def test_a_program_that_starts_during_a_load_is_not_learned_as_the_model(
    serve, gpus, threads, gate, tmp_path
):
    models = {"a": fake(f"--vram 3000 --load-gate {gate}")}
    swapper = serve(models, budget="auto", env=gpus(10000, attribution="host pids"))
    loading = threads.submit(swapper.chat, "a")
    wait_until(lambda: list(tmp_path.glob("*.alloc")))
    fake_gpus.allocate([4000], os.getpid())
    gate.touch()
    loading.result()
    swapper.unload()
    swapper.chat("a")
    assert swapper.model("a")["memory"]["cuda0"] == 3000 * MIB
    assert "still shows its memory in use" not in swapper.log


def failing(folder, failure, flags="", **keys):
    """A server that ends like this at its start while the file `fails` exists."""
    text = f'[ -e {folder}/fails ] && {{ {failure}; }}\nexec {FAKE} --port "$1" {flags}'
    (folder / "fails").touch()
    return {"cmd": f"{script(folder / 'run', text)} ${{PORT}}", **keys}


def test_a_failed_assertion_is_no_want_of_memory(serve, gpus, tmp_path):
    harmless = "warning: failed to mlock 4096-byte buffer: Cannot allocate memory"
    failure = f"echo '{harmless}'; echo 'GGML_ASSERT(n_tokens > 0) failed'; kill -ABRT $$"
    models = {
        "healthy": fake("--vram 3000", vram="3000MiB"),
        "a": failing(tmp_path, failure, "--vram 3000", vram="3000MiB"),
    }
    swapper = serve(models, budget="9000MiB", env=gpus(10000))
    swapper.chat("healthy")
    assert "GGML_ASSERT" in swapper.post("a").text
    assert ready(swapper) == {"healthy"}
    (tmp_path / "fails").unlink()
    swapper.chat("a")
    assert ready(swapper) == {"healthy", "a"}


@pytest.mark.parametrize(
    "failure", ["rm $(dirname $0)/fails; kill -KILL $$", "echo 'out of memory'; exit 1"]
)
def test_a_size_is_kept_only_if_more_room_has_mended_a_shortage(serve, tmp_path, failure):
    """The first may have been the kernel's doing, and the second fails alone too."""
    size = {"vram": {"host": "100MiB"}}
    a = failing(tmp_path, failure, **size)
    swapper = serve({"healthy": fake(**size), "a": a}, budget={"host": "1GiB"})
    swapper.chat("healthy")
    assert (swapper.post("a").status_code == 200) == ("KILL" in failure)
    assert swapper.log.count("Trying again after unloading more") == 1
    (tmp_path / "fails").unlink(missing_ok=True)
    swapper.chat("a")
    swapper.restart()
    swapper.chat("healthy")
    swapper.chat("a")
    assert ready(swapper) == {"healthy", "a"}


def test_a_degraded_model_gets_all_its_layers_once_they_fit(serve, gpus, tmp_path):
    model = {"cmd": llama_on_a_fake_gpu(tmp_path), "env": ["EXTRA=400"], "cpuFallback": True}
    swapper = serve({"a": model}, budget="auto", env=gpus(3000))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as game:
        assert fake_gpus.allocate([1800], game.pid)
        swapper.chat("a", max_tokens=1)
        assert "of its 17 layers" in swapper.model("a")["degraded"]
    swapper.unload()
    swapper.chat("a", max_tokens=1)
    assert swapper.model("a")["degraded"] == ""
    assert swapper.model_processes()[0].cmdline().count("-ngl") == 1
