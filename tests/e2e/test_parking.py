"""Parking, against stand-ins for each engine's routes and a fake GPU."""

import signal

import pytest

from tests.support.servers import fake, is_running, run_cli, wait_until

MIB = 1 << 20
FLAGS = {
    "vllm": "--enable-sleep-mode",
    "sglang": "--enable-memory-saver --enable-weights-cpu-backup",
    "comfyui": "",
    "routes": "",
}
OTHER = fake("--vram 6000", vram="6000MiB")


class Record:
    def __init__(self, path):
        self.path = path

    def lines(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [line.strip() for line in lines]

    def life(self):
        words = (line.split()[0] for line in self.lines())
        return [word for word in words if word in ("start", "sleep", "wake")]


@pytest.fixture
def record(tmp_path):
    yield (record := Record(tmp_path / "record"))
    assert not [line for line in record.lines() if line.startswith("violation")]


@pytest.fixture
def start(serve, gpus, record):
    def start(kind="vllm", flags=None, extra="", attribution="exact", keys=(), **config):
        park = {"sleep": "POST /rest", "wake": "put /rise {}"} if kind == "routes" else kind
        flags = f"--parks {kind} {FLAGS[kind] if flags is None else flags} --record {record.path}"
        big = fake(f"{flags} --vram 6000 --remains 500 {extra}", vram="6000MiB", park=park)
        models = {"big": big | dict(keys), "other": OTHER} | config.pop("models", {})
        config = {"budget": {"cuda0": "9000MiB"}, **config}
        return serve(models, env=gpus(10000, attribution=attribution), **config)

    return start


@pytest.mark.parametrize(
    ("kind", "attribution"), [*((kind, "exact") for kind in FLAGS), ("vllm", "not available")]
)
def test_a_victim_parks_after_its_reply_and_wakes_in_the_same_process(
    start, record, threads, gate, kind, attribution
):
    swapper = start(kind, attribution=attribution, stallTimeout=1)
    pid = swapper.chat("big").json["seen"]["pid"]
    with swapper.stream("big", gate=str(gate)) as running:
        waiting = threads.submit(swapper.chat, "other")
        swapper.wait_for("big", state="draining")
        gate.touch()
        assert running.rest()[-1] == "[DONE]"
    waiting.result()
    big = swapper.model("big")
    assert (big["state"], big["memory"]["cuda0"]) == ("parked", 500 * MIB)
    assert swapper.status()["memory"]["cuda0"]["used"] == 6500 * MIB
    assert [row["model"] for row in swapper.http.get("/running").json()["running"]] == ["other"]
    assert swapper.chat("big").json["seen"]["pid"] == pid
    assert swapper.states() == {"big": "ready", "other": "stopped"}
    assert swapper.status()["memory"]["cuda0"]["used"] == 6000 * MIB
    assert record.life() == ["start", "sleep", "wake"]


def test_with_no_budget_two_models_park_in_turn(start, record):
    second = fake("--parks vllm --enable-sleep-mode --vram 6000", park="vllm")
    swapper = start(models={"other": second}, budget=None)
    for name in ("big", "other") * 2:
        swapper.chat(name)
    assert (swapper.states(), swapper.loads()) == ({"big": "parked", "other": "ready"}, 2)


def test_it_is_stopped_when_what_it_still_holds_is_needed(start):
    swapper = start(models={"huge": fake("--vram 8800", vram="8800MiB")})
    for name in ("big", "other", "huge"):
        swapper.chat(name)
    assert swapper.states() == {"big": "stopped", "other": "stopped", "huge": "ready"}


def test_it_is_stopped_at_once_if_ram_could_not_hold_its_weights(start, record):
    swapper = start(budget={"cuda0": "9000MiB", "host": "2GiB"})
    swapper.chat("big")
    swapper.chat("other")
    assert (swapper.states()["big"], record.life()) == ("stopped", ["start"])


def test_the_size_of_its_weights_says_how_much_ram_it_will_take(start, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(MIB))
    swapper = start(extra=f"--model {tmp_path}", budget={"cuda0": "9000MiB", "host": "2GiB"})
    swapper.chat("big")
    swapper.chat("other")
    assert swapper.states()["big"] == "parked"


FAULTS = {
    "the park is refused": ("vllm", None, "--refuse /sleep", "/sleep.level=1 gave 500"),
    "the park frees nothing": ("vllm", "", "", "still holds 6000 MiB"),
    "it dies as it parks": ("vllm", None, "--die-at /sleep", "could not be parked|exited"),
    "the wake is refused": ("vllm", None, "--refuse /wake_up", "stopped, as it could not be woken"),
    "it dies as it wakes": ("vllm", None, "--die-at /wake_up", "could not be woken|exited"),
    "it would lose its weights": ("sglang", "--enable-memory-saver", "", "without --enable-wei"),
}


@pytest.mark.parametrize(("kind", "flags", "extra", "said"), FAULTS.values(), ids=FAULTS)
def test_a_failed_park_or_wake_is_a_stop_and_a_start(start, record, kind, flags, extra, said):
    swapper = start(kind, flags, extra)
    for name in ("big", "other", "big"):
        swapper.chat(name)
    assert record.life().count("start") == 2
    swapper.wait_for_log(said)


@pytest.mark.parametrize("cause", ["swap", "pause"])
def test_comfyui_finishes_jobs_that_have_outlived_their_requests(
    start, record, threads, gate, cause
):
    swapper = start("comfyui")
    swapper.http.post("/upstream/big/prompt", json={"gate": str(gate)}).raise_for_status()
    action = (swapper.chat, "other") if cause == "swap" else (swapper.http.post, "/api/pause")
    waiting = threads.submit(*action)
    wait_until(lambda: record.lines().count("queue") > 1)
    assert (waiting.done(), record.life()) == (False, ["start"])
    gate.touch()
    waiting.result()
    assert "job done" in record.lines()
    assert swapper.states()["big"] == ("parked" if cause == "swap" else "stopped")


@pytest.mark.parametrize("end", ["ttl", "unload", "pause", "reload", "sigkill"])
def test_a_parked_server_ends_as_any_other_does(start, end):
    swapper = start(keys={"ttl": "1s"} if end == "ttl" else {})
    swapper.chat("big")
    (process,) = swapper.model_processes()
    swapper.chat("other")
    if end == "unload":
        assert swapper.cli("models", "unload", "--all").stdout == "Every model is unloaded.\n"
    elif end == "pause":
        swapper.http.post("/api/pause").raise_for_status()
    elif end == "reload":
        swapper.write_config(swapper.config | {"models": {"other": OTHER}})
        swapper.http.post("/api/reload").raise_for_status()
    elif end == "sigkill":
        swapper.stop(signal.SIGKILL)
    wait_until(lambda: not is_running(process))


def test_clients_cannot_reach_the_routes_that_park_it(start, record):
    swapper = start()
    for path in ("sleep?level=2", "wake_up", "collective_rpc/", "%73leep"):
        assert swapper.http.post(f"/upstream/big/{path}").status_code == 403
    assert record.life() == []


def test_config_check_names_what_is_wrong(tmp_path):
    (config := tmp_path / "swapper.yaml").write_text(
        "models:\n"
        "  a: {cmd: 'vllm serve m --port ${PORT}', park: VLLM}\n"
        "  b: {cmd: 'sh ${PORT}', park: {sleep: sleep}}\n"
    )
    assert "Write it like POST /sleep" in run_cli("config", "check", "--config", config).stdout
    config.write_text(config.read_text().replace("sleep}", "/sleep}"))
    assert "without --enable-sleep-mode" in run_cli("config", "check", "--config", config).stdout
