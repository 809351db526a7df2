"""Models whose weights overflow the GPU, which is a fake at NVML's own interface."""

import json
import os
import shutil

import pytest
import yaml

from tests.support import hollow
from tests.support.builds import script
from tests.support.nvml import fake_gpus
from tests.support.servers import fake, llama, run_cli
from tools.sized_gguf import Shape

MIB = 1 << 20
GIB = 1 << 30
# The shapes of Qwen3's 30B-A3B, 32B and 8B, which have about 16, 16 and 4 GiB here.
SHAPES = {
    "experts": Shape(layers=48, width=2048, feed_forward=768, heads=32, kv_heads=4, experts=128),
    "dense": Shape(layers=64, width=5120, feed_forward=25600, heads=64, kv_heads=8),
    "small": Shape(layers=36, width=4096, feed_forward=12288, heads=32, kv_heads=8),
}
# 54 MiB of experts in each layer, and 16 MiB of KV cache in all.
TINY = Shape(layers=4, width=128, feed_forward=1024, heads=1, kv_heads=1, experts=256)


@pytest.fixture
def look(tmp_path, gpus):
    """Gives the commands and the plan for some of the shapes, with these GPUs and settings."""

    def look(names, *totals, ram="56GiB", gpu="auto", **config):
        folder = tmp_path / "models"
        folder.mkdir()
        for name in names.split():
            hollow.write(folder / f"{name}.gguf", SHAPES[name])
        budget = {"host": ram} | {f"cuda{number}": gpu for number in range(len(totals))}
        settings = tmp_path / "settings.yaml"
        settings.write_text(yaml.safe_dump({"budget": budget, **config}))
        env = gpus(*totals)
        # With no llama-fit-params beside it, the estimates are the same on every build.
        env = os.environ | env | {"PATH": str(script(tmp_path / "llama-server", "").parent)}
        words = [folder, "--config", settings, "--json"]
        checked = json.loads(run_cli("config", "check", *words, env=env).stdout)["models"]
        plan = json.loads(run_cli("models", "plan", *words, env=env).stdout)
        return {
            model["id"]: model | {"flags": " ".join(checked[model["id"]]["argv"][5:])}
            for model in plan["models"]
        }

    return look


def weights(model, device):
    return model["estimate"][device]["weights"] / GIB


def test_on_a_card_of_12_gib(look):
    models = look("experts dense small", 12288)
    # Any flag that places tensors would turn llama-server's --fit off.
    assert {model["flags"] for model in models.values()} == {"-c 32768"}
    assert all(model["fits"] for model in models.values())

    experts = models["experts"]
    assert "context of 32768" in experts["degraded"]
    assert "the experts of 27 of its 48 layers in RAM" in experts["degraded"]
    assert experts["estimate"]["cuda0"]["kv"] == 3 * GIB
    assert weights(experts, "host") == pytest.approx(8.5, abs=0.1)
    assert experts["memory"]["cuda0"] == (12288 - 1024 - 100) * MIB
    assert experts["memory"]["host"] > 8.5 * GIB

    assert "only 27 of its 65 layers on the GPU" in models["dense"]["degraded"]
    assert models["dense"]["memory"]["host"] > 14 * GIB
    assert models["small"]["degraded"] == ""


def test_with_little_ram_the_context_is_shorter(look):
    models = look("experts dense", 12288, ram="8GiB")
    assert (models["experts"]["flags"], models["experts"]["fits"]) == ("-c 8192", True)
    assert (models["dense"]["flags"], models["dense"]["fits"]) == ("-c 4096", False)
    assert "It would fit with a context of" in models["dense"]["advice"]


def test_a_budget_below_the_card_is_passed_on_to_the_server(look):
    models = look("experts small", 24576, gpu="10GiB")
    assert models["experts"]["flags"] == "-c 32768 --fit-target 14336"
    assert (models["experts"]["fits"], models["experts"]["memory"]["cuda0"]) == (True, 10 * GIB)
    assert models["small"]["flags"] == "-c 32768"


def test_two_cards_are_both_filled(look):
    experts = look("experts", 8192, 6144)["experts"]
    assert (experts["flags"], experts["fits"]) == ("-c 32768", True)
    assert weights(experts, "cuda0") > weights(experts, "cuda1") > 3
    assert 7 < weights(experts, "host") < 9


def test_layers_that_the_user_has_fixed_are_not_counted_on_to_move(look):
    experts = look("experts", 12288, discovered={"context": "32k", "args": "-ngl all"})["experts"]
    assert not experts["fits"]
    assert "the experts of 27 of its 48 layers in RAM (--n-cpu-moe 27)" in experts["advice"]


def test_a_model_that_fits_keeps_the_command_that_names_its_snapshots(tmp_path, gpus, release):
    hollow.write(tmp_path / "dense.gguf", SHAPES["dense"])
    env = gpus(22528)
    earlier = {"PYTHONPATH": f"{release['PYTHONPATH']}:{env['PYTHONPATH']}"}
    now, before = (
        yaml.safe_load(run_cli("config", "init", ".", env=os.environ | e, cwd=tmp_path).stdout)
        for e in (env, earlier)
    )
    assert now == before
    assert "-c 8192" in now["models"]["dense"]["cmd"]


def server_on_the_fake_gpu(folder):
    """The real server, after taking all but 1 GiB of what is free, as its --fit would."""
    taken = "1600 - 100 - 1024 - sum(fake_gpus.allocations(0).values())"
    allocate = f'python -c "import fake_gpus; fake_gpus.allocate([{taken}], $$)"'
    (folder / "bin").mkdir()
    script(folder / "bin/llama-server", f'{allocate}\nexec {shutil.which("llama-server")} "$@"')
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


def test_a_found_model_runs_and_its_ram_is_measured(serve, gpus, tmp_path):
    file = hollow.write(tmp_path / "big.gguf", TINY, context=8192)
    swapper = serve(
        {"helper": fake("--vram 20", vram={"cuda0": "20MiB"}, resident=True)},
        budget={"cuda0": "auto", "host": "2GiB"},
        args=["serve", file, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"],
        env=gpus(1600) | server_on_the_fake_gpu(tmp_path),
    )
    assert swapper.model("big")["memory"]["cuda0"] == (1600 - 160 - 100 - 20) * MIB
    swapper.wait_for_log("big: it is too large for the GPU, so with a context of 8192")
    swapper.chat("helper")
    swapper.chat("big", max_tokens=1)
    swapper.wait_for_log('"big" runs degraded: .* context of 8192 .* 4 of its 4 layers in RAM')
    big = swapper.model("big")
    assert (big["context"], big["memory_source"]) == (8192, "measured")
    assert big["memory"]["host"] > 4 * 54 * MIB
    assert swapper.states() == {"helper": "ready", "big": "ready"}

    swapper.unload()
    fake_gpus.allocate([1200], os.getpid())  # so there is less room than it was measured with
    swapper.chat("big", max_tokens=1)
    assert "only 0 of its 5 layers on the GPU" in swapper.model("big")["degraded"]


def test_the_fallback_moves_experts_before_layers(serve, gpus, tmp_path):
    file = hollow.write(tmp_path / "big.gguf", TINY, context=8192)
    models = {"big": llama(file, "-ngl 99", cpuFallback=True)}
    env = gpus(1600) | server_on_the_fake_gpu(tmp_path)
    swapper = serve(models, budget={"cuda0": "570MiB"}, env=env)
    swapper.chat("big", max_tokens=1)
    assert swapper.model("big")["degraded"] == "the experts of 2 of its 4 layers in RAM"
    assert " -ncmoe 2" in " ".join(swapper.model_processes()[0].cmdline())


def test_the_real_server_takes_a_margin_for_each_gpu(serve, gpus, tmp_path):
    file = hollow.write(tmp_path / "big.gguf", TINY, context=8192)
    swapper = serve(
        budget="500MiB",
        args=["serve", file, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"],
        env=gpus(4000, 3000),
    )
    swapper.chat("big", max_tokens=1)
    assert "--fit-target 3500,2500" in " ".join(swapper.model_processes()[0].cmdline())
