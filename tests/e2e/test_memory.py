"""A budget that measures for itself, with real processes and real RAM."""

import json
import sys

import pytest

from tests.support.builds import IS_OLD
from tests.support.servers import FAKE, fake, llama, llama_command, wait_until
from tests.support.texts import prose
from tools import sized_gguf

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses its memory accounting")
MIB = 1 << 20
TWO = {"a": llama("smollm2-135m"), "b": llama("smollm2-135m", "--alias b")}


@pytest.mark.parametrize(("budget", "a_ends"), [("420MiB", "stopped"), ("900MiB", "ready")])
def test_with_nothing_declared_the_budget_decides(serve, budget, a_ends):
    swapper = serve(TWO, budget=budget)
    estimated = swapper.model("a")
    swapper.chat("a", max_tokens=1)
    measured, resident = swapper.model("a"), swapper.model_processes()[0].memory_info().rss
    assert (estimated["memory_source"], measured["memory_source"]) == ("estimated", "measured")
    for model in (estimated, measured):
        assert 0.9 <= model["memory"]["host"] / resident <= 1.5
    swapper.chat("b", max_tokens=1)
    assert swapper.states() == {"a": a_ends, "b": "ready"}


def test_the_peak_is_kept_across_a_restart_until_the_command_changes(serve):
    swapper = serve({"a": fake()}, budget="1GiB")
    assert swapper.model("a")["memory_source"] == "unknown"
    swapper.chat("a", grow=200)
    swapper.restart()
    assert swapper.model("a")["memory_source"] == "measured"
    assert 200 < swapper.model("a")["memory"]["host"] / MIB < 260
    swapper.write_config({"models": {"a": fake("--hold 1")}})
    swapper.restart()
    assert swapper.model("a")["memory_source"] == "unknown"


def test_damaged_or_unwritable_figures_are_only_a_warning(serve, tmp_path):
    swapper = serve({"a": fake()}, budget="1GiB")
    swapper.chat("a")
    swapper.stop()
    (figures,) = (swapper.folder / "state").rglob("learned/*.json")
    figures.write_text("{")
    swapper.start()
    swapper.wait_for_log("is damaged")
    swapper.chat("a")

    swapper = serve({"a": fake()}, budget="1GiB", env={"XDG_STATE_HOME": str(figures)})
    swapper.chat("a")
    assert (swapper.stop(), "can't be stored" in swapper.log) == (0, True)


def test_an_idle_model_goes_when_the_others_outgrow_the_budget(serve):
    swapper = serve({"a": fake("--hold 100"), "b": fake("--hold 101")}, budget="400MiB")
    for name in "aba":
        swapper.chat(name)
    assert swapper.states() == {"a": "ready", "b": "ready"}
    swapper.chat("a", grow=200)
    swapper.wait_for("b", state="stopped")
    assert swapper.states()["a"] == "ready"


@needs_linux
def test_a_server_outside_our_process_tree_is_measured_by_the_change(serve, tmp_path):
    # The inner shell exits at once, so the server belongs to nobody, as a container's does.
    command = f"sh -c '({FAKE} --port ${{PORT}} --hold 2000 &); exec sleep 600'"
    swapper = serve({"a": {"cmd": command}}, budget="auto")
    swapper.chat("a")
    assert swapper.model("a")["memory"]["host"] > 500 * MIB  # other tests' memory blurs it


@needs_linux
def test_a_real_allocation_failure_beside_another_model_ends_in_an_answer(serve, tmp_path):
    # The limit stands for a device that the first model has filled.
    pid = tmp_path / "pid"
    first = f"sh -c 'echo $$ > {pid}; exec {llama_command('tiny-a')}'"
    second = f"sh -c 'kill -0 $(cat {pid}) && ulimit -d 300000; exec {llama_command('tiny-wide')}'"
    swapper = serve({"first": {"cmd": first}, "second": {"cmd": second}}, budget="4GiB")
    swapper.chat("first")
    assert swapper.chat("second", max_tokens=1).text
    assert swapper.states() == {"first": "stopped", "second": "ready"}
    lost_its_words = IS_OLD and "was killed while loading" in swapper.log
    assert lost_its_words or "ran out of memory while loading" in swapper.log


def test_what_cannot_fit_says_what_would(serve):
    swapper = serve({"a": llama("tiny-wide", "-c 8192")}, budget="600MiB")
    message = swapper.post("a").json()["error"]["message"]
    assert "where the budget is 600 MiB. It would fit with a context of 2048 (-c 2048)" in message
    swapper.http.post("/api/models/load/a", json={"context": 2048}).raise_for_status()
    assert swapper.model_processes()[0].memory_info().rss < 600 * MIB


@pytest.mark.parametrize("snapshots", [True, False])
def test_the_servers_ram_cache_stays_within_the_budget(serve, snapshots):
    # Each chat takes 60 MiB. In 32 bits, that needs half as many tokens to be evaluated.
    model = llama("tiny-wide", "-c 256 -np 1 -ctk f32 -ctv f32")
    swapper = serve({"a": model}, budget="400MiB", snapshots=snapshots)
    for number in range(12):
        swapper.chat("a", prose(number, 100), max_tokens=1)
        assert swapper.model_processes()[0].memory_info().rss < 400 * MIB
    assert swapper.chat("a", prose(10, 100), max_tokens=1).reused > 100


@pytest.mark.parametrize("declared", [{}, {"vram": "50MiB"}])
def test_the_status_shows_what_a_model_really_holds(serve, declared):
    swapper = serve({"a": fake(**declared)}, budget="100MiB")
    swapper.chat("a", grow=200)
    wait_until(lambda: swapper.status()["memory"]["host"]["used"] > 200 * MIB)
    assert swapper.model("a")["memory"]["host"] > 200 * MIB
    assert swapper.chat("a").text


def test_a_vram_that_is_too_low_does_not_break_the_budget(serve):
    models = {"a": fake("--hold 200", vram="230MiB"), "low": fake("--hold 201", vram="10MiB")}
    swapper = serve(models, budget="300MiB")
    for name in ("a", "low"):
        swapper.chat(name)
    wait_until(lambda: list(swapper.states().values()).count("ready") == 1)
    swapper.unload()
    for name in ("low", "a"):
        swapper.chat(name)
    assert swapper.states() == {"a": "ready", "low": "stopped"}


def test_a_reload_that_lowers_the_budget_unloads_what_no_longer_fits(serve):
    swapper = serve({"a": fake("--hold 200")}, budget="300MiB")
    swapper.chat("a")
    swapper.write_config(swapper.config | {"budget": "100MiB"})
    assert "will not fit" in swapper.http.post("/api/reload").text
    swapper.wait_for("a", state="stopped")
    assert swapper.post("a").status_code == 507


def test_plan_loads_nothing(serve):
    models = {
        "small": llama("tiny-a"),
        "wide": llama("tiny-wide"),
        "twin": llama("tiny-wide"),
        "opaque": fake(),
    }
    swapper = serve(models, budget="1GiB")
    plan = json.loads(swapper.cli("models", "plan", "--json").stdout)
    small, wide, _, opaque = plan["models"]
    assert wide["estimate"]["host"]["kv"] == 512 * MIB
    assert (small["fits_beside"], wide["fits_beside"], opaque["fits"]) == (
        ["wide", "twin"],
        ["small"],
        None,
    )
    assert [(s["slots"], s["context"]) for s in wide["slots"]] == [
        (1, 3584),
        (2, 1792),
        (4, 768),
        (8, 256),
    ]
    assert swapper.model_processes() == []
    text = swapper.cli(
        "models", "plan", "wide", "--config", swapper.config_path, "--budget", "300MiB"
    ).stdout
    assert "Does not fit. It would fit with a context of 768" in text


def test_a_resize_waits_for_replies_and_requests_wait_through_it(serve, threads):
    swapper = serve({"a": llama("tiny-a", "-c 4096")}, budget="200MiB")
    with swapper.stream("a", max_tokens=3000) as stream:
        options = {"slots": 2, "context": 1024}
        resize = threads.submit(swapper.http.post, "/api/models/load/a", json=options)
        swapper.wait_for("a", state="draining")
        waiting = threads.submit(swapper.chat, "a")
        assert stream.rest()[-2]["timings"]["predicted_n"] == 3000
    assert (resize.result().json()["context"], len(resize.result().json()["slots"])) == (512, 2)
    assert waiting.result().text

    too_large = swapper.cli("models", "load", "a", "--context", "1000000")
    assert (too_large.returncode, "stays as it is" in too_large.stderr) == (1, True)
    assert (swapper.states()["a"], swapper.loads()) == ("ready", 2)
    assert "0 of 4" in swapper.cli("models", "load", "a", "--reset").stdout
    assert swapper.cli("models", "unload", "a").returncode == 0
    wait_until(lambda: not swapper.model_processes())


@needs_linux
def test_a_resize_that_fails_is_undone(serve):
    command = "prlimit --data=400000000 " + llama_command("tiny-wide", "-c 256")
    swapper = serve({"a": {"cmd": command}})
    refusal = swapper.http.post("/api/models/load/a", json={"context": 4096})
    assert (refusal.status_code, "back at its earlier size" in refusal.text) == (502, True)
    assert swapper.model("a")["context"] == 256


def test_weights_that_are_repacked_for_the_cpu_count_in_the_estimate(serve, tmp_path):
    sized_gguf.write(path := tmp_path / "q4.gguf", sized_gguf.SHAPES["0.1b"], seed=1)
    swapper = serve({"a": llama(path)}, budget="auto")
    (model,) = swapper.http.get("/api/plan?model=a").json()["models"]
    assert model["estimate"]["host"]["weights"] > path.stat().st_size * 0.9
