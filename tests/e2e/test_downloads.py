"""Models that llama-server fetches with -hf."""

import threading

import pytest

from tests.support.builds import NEW
from tests.support.hub import REPOSITORY, Hub
from tests.support.servers import llama, model_file, wait_until
from tests.support.texts import prose

COMMAND = f"{NEW} --port ${{PORT}} -t 1 -c 2048 -hf {REPOSITORY}"
SHORTEST_TIMEOUT = 15  # as in llama-swap


@pytest.fixture
def hub():
    files = {"tiny-Q8_0.gguf": "tiny-wide", "tiny-Q4_K_M.gguf": "tiny-a"}
    with Hub({name: model_file(source).read_bytes() for name, source in files.items()}) as hub:
        yield hub
        hub.shutdown()


@pytest.mark.parametrize(("quant", "same"), [("", "tiny-a"), (":q8_0", "tiny-wide")])
def test_a_file_on_disk_gives_an_estimate_and_snapshots(serve, hub, quant, same):
    env = {"MODEL_ENDPOINT": hub.url}
    swapper = serve({"a": {"cmd": COMMAND + quant}}, env=env, budget="8GiB")
    assert swapper.model("a")["memory_source"] == "unknown"
    swapper.chat("a", prose(1, 100))
    swapper.stop()
    swapper.write_config(
        {"models": {"a": {"cmd": f"{COMMAND}{quant} --metrics"}, "b": llama(same)}}
    )
    swapper.start()
    ours, local = swapper.model("a"), swapper.model("b")
    assert (ours["memory_source"], ours["memory"]) == ("estimated", local["memory"])
    assert swapper.chat("a", prose(1, 100)).evaluated == 1


def test_a_download_outlasts_the_timeout_only_while_it_advances(serve, hub, threads):
    """The two run side by side, as the timeout can't be made shorter."""
    has_failed, never = threading.Event(), threading.Event()
    with Hub(hub.files) as stalling:
        stalling.before_piece = lambda number: number == 50 and never.wait()
        hub.before_piece = lambda number: has_failed.wait(0.4)
        models = {
            name: {"cmd": COMMAND, "env": [f"MODEL_ENDPOINT={one.url}", f"LLAMA_CACHE={name}"]}
            for name, one in (("slow", hub), ("stalled", stalling))
        }
        models["slow"]["cmd"] = f"sh -c 'cd . && {COMMAND}'"
        groups = {"both": {"members": list(models), "swap": False}}
        swapper = serve(models, healthCheckTimeout=SHORTEST_TIMEOUT, groups=groups)
        slow = threads.submit(swapper.chat, "slow")
        first = wait_until(lambda: swapper.model("slow")["downloaded_bytes"])
        wait_until(lambda: swapper.model("slow")["downloaded_bytes"] > first)
        assert swapper.status()["queue"][0]["waiting_for"].startswith("its model to download (")
        assert "still not ready" in swapper.post("stalled").text
        assert swapper.model("slow")["state"] == "starting"
        has_failed.set()
        never.set()
        stalling.shutdown()
    assert slow.result().text
    assert swapper.model("slow")["downloaded_bytes"] is None
