"""Windows' GPU driver, which moves what doesn't fit to RAM and reports no error."""

import os

from tests.support.nvml import fake_gpus
from tests.support.servers import fake

MIB = 1 << 20
WINDOWS = {"attribution": "not available", "windows": True}


def test_a_model_that_overflows_beside_another_is_loaded_again_without_it(serve, gpus):
    models = {name: fake("--vram 6000", vram="2000MiB") for name in "ab"}
    swapper = serve(models, budget="auto", env=gpus(10000, **WINDOWS))
    swapper.chat("a")
    swapper.chat("b")
    assert swapper.states() == {"a": "stopped", "b": "ready"}
    model = swapper.model("b")
    assert model["memory"]["cuda0"] == 6000 * MIB
    assert not model["degraded"]
    swapper.chat("a")
    swapper.chat("b")
    assert swapper.log.count("ran out of memory while loading") == 1


def test_a_model_that_overflows_by_itself_runs_degraded_and_its_size_is_not_learned(serve, gpus):
    swapper = serve({"a": fake("--vram 6000")}, budget="auto", env=gpus(10000, **WINDOWS))
    fake_gpus.allocate([7000], os.getpid())
    swapper.chat("a")
    model = swapper.model("a")
    assert "it has filled cuda0" in model["degraded"]
    assert model["memory_source"] != "measured"
    assert '"a" runs degraded' in swapper.wait_for_log(".*runs degraded.*")[0]

    swapper.unload()
    fake_gpus.allocate([0], os.getpid())
    swapper.chat("a")
    model = swapper.model("a")
    assert model["memory"]["cuda0"] == 6000 * MIB
    assert not model["degraded"]


def test_a_full_card_is_no_overflow_if_the_model_holds_all_that_it_is_known_to_need(serve, gpus):
    swapper = serve({"a": fake("--vram 6000")}, env=gpus(10000, **WINDOWS))
    swapper.chat("a")
    swapper.unload()
    fake_gpus.allocate([3800], os.getpid())
    swapper.chat("a")
    assert not swapper.model("a")["degraded"]
