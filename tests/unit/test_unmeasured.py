"""What follows from llama.cpp's list of devices, where no driver tells swapper of a GPU."""

import pytest

from swapper.config.types import Model
from swapper.config.units import GIB
from swapper.engines.estimator import Estimate
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.install.sight import gpus_in
from swapper.engines.llama.install.unmeasured import on_a_mac, on_a_pc
from swapper.engines.llama.memory import offload
from swapper.memory import meter
from swapper.memory.assumed import assumed_use
from swapper.system.devices import Device
from swapper.system.drm import Node
from tests.support.releases import listed

INTEGRATED = Node("intel", True, "")
CARD = Node("intel-arc", False, "")
IRIS = "Intel(R) Iris(R) Xe Graphics (ADL GT2)"


def devices(monkeypatch, descriptions, nodes, *measured):
    lines = (listed(f"Vulkan{n}", text, 8192) for n, text in enumerate(descriptions))
    found = on_a_pc(gpus_in("\n".join(lines)), nodes, measured)
    monkeypatch.setattr(meter, "read_gpus", lambda _: [Device(n, 8 * GIB, 0) for n in measured])
    return meter.read_devices((), found)


CARDS = {
    "integrated": (["Intel(R) Arc(tm) Graphics (MTL)"], [INTEGRATED], []),
    "a card": (["Intel(R) Graphics (BMG G21)"], [CARD], ["vulkan0"]),
    "both": (["Intel(R) Arc(TM) B580 Graphics", IRIS], [INTEGRATED, CARD], ["vulkan0"]),
    "nouveau": (
        [IRIS, "GeForce RTX 3060 (NVK)"],
        [INTEGRATED, Node("nouveau", False, "")],
        ["vulkan1"],
    ),
    "software": (["llvmpipe (LLVM 15.0.6, 256 bits)"], [CARD], []),
}


@pytest.mark.parametrize(("descriptions", "nodes", "cards"), CARDS.values(), ids=CARDS)
def test_only_cards_become_devices(monkeypatch, descriptions, nodes, cards):
    assert [d.name for d in devices(monkeypatch, descriptions, nodes)] == [*cards, "host"]


@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ("", {}, {"cuda0"}),
        ("--device Vulkan0", {}, set()),
        ("--device Vulkan1", {}, {"cuda0"}),
        ("--device CUDA0", {}, {"cuda0"}),
        ("--device Vulkan0", {"GGML_VK_VISIBLE_DEVICES": "1"}, {"cuda0"}),
    ],
)
def test_vulkan_numbers_a_laptops_two_gpus_together(monkeypatch, words, env, expected):
    found = devices(monkeypatch, [IRIS, "NVIDIA GeForce RTX 4070"], [INTEGRATED], "cuda0")
    command = Flags.of(Model(cmd=("llama-server", *words.split()), env=tuple(env.items())))
    assert offload.shares(command, found).keys() == expected


def test_a_build_without_metal_has_no_working_set():
    assert on_a_mac([], 0, 24 * GIB).working_set is None


@pytest.mark.parametrize(("gpu_layers", "is_counted"), [("99", True), ("0", False)])
def test_buffers_in_shared_ram_are_the_models_own(monkeypatch, gpu_layers, is_counted):
    estimate = Estimate()
    estimate.parts["host"].weights = 5 * GIB
    model = meter.Meter(estimate, False)
    machine = devices(monkeypatch, [IRIS], [INTEGRATED])
    model.assumed = assumed_use(Model(cmd=("llama-server", "-ngl", gpu_layers)), estimate, machine)
    model.sample(None, quickly=False)
    model.look_at_ram()
    assert model.private == 5 * GIB * is_counted  # and so not another program's as well
