"""The dashboard in real Chromium, against real swaps."""

import contextlib
import json
import re
import signal
import threading

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import Cluster, Nats
from tests.support.pages import button, check_layout, row, sign_in
from tests.support.prefixing import prefixing_proxy
from tests.support.servers import assistant, fake, llama, system, user
from tests.support.texts import prose


def test_it_shows_a_parked_model_and_a_pause(serve, visit):
    swapper = serve({"big": fake("--parks vllm", park="vllm"), "other": fake()})
    swapper.chat("big")
    swapper.chat("other")
    page = visit(swapper.url)
    expect(row(page, "big")).to_contain_text('Parked, as "other" needs its place.')
    expect(page.locator('#timeline [data-key="big"] .band.parked')).to_be_visible()
    check_layout(page, "parked")
    button(page, "Wake big").click()
    swapper.wait_for("big", state="ready")
    button(page, "Pause").click()
    expect(page.locator("#paused")).to_contain_text("swapper is paused until")
    assert swapper.post("other").status_code == 503
    check_layout(page, "paused")
    button(page, "Resume serving").click()
    expect(page.locator("#paused")).to_be_hidden()


def test_it_shows_a_swap_as_it_happens_and_can_act_on_it(serve, visit, threads, gate):
    models = {
        "a": llama(slotTags={"batch": {"slots": [3]}}, vram="600MiB"),
        "slow": fake(vram="700MiB"),
    }
    swapper = serve(models, budget="1GiB")
    page = visit(swapper.url)
    expect(page.locator("#queue")).to_have_text("No request is open.")
    check_layout(page, "empty")

    page.get_by_role("button", name="Load a").focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Unload a")).to_be_focused()
    swapper.chat("a", prose(1, 300), {"x-swapper-session": "work"})
    expect(row(page, "a").locator(".slot")).to_have_text(
        [re.compile("0work · 32[78]"), "1empty", "2empty", "3empty · #batch"]
    )
    expect(page.locator("#memory")).to_contain_text("600 MiB of 1024 MiB budget")

    with swapper.stream("slow", gate=str(gate)) as stream:
        waiting = threads.submit(swapper.chat, "a", prose(1, 300))
        expect(page.locator("#queue")).to_contain_text('Waiting for "slow" to finish 1 reply')
        expect(page.locator('#timeline [data-key="slow"] .band.draining')).to_be_visible()
        page.locator("#queue .item", has_text="Generating").get_by_role("button").click()
        assert stream.rest()[-1]["error"]["code"] == "cancelled"
    assert waiting.result().evaluated == 1
    expect(page.locator("#requests tbody tr").first).to_contain_text("Restored")
    expect(page.locator("#requests")).to_contain_text("no earlier prompt starts the same way")
    for part in (".band.starting", ".band.ready", ".load", ".restore", ".prompt", ".generation"):
        expect(page.locator(f'#timeline [data-key="a"] {part}').last).to_be_attached()

    page.get_by_role("button", name="Forget work").click()
    expect(page.locator("#sessions")).not_to_contain_text("work")
    page.get_by_label("Whose log").select_option("a")
    expect(page.locator("#log")).to_contain_text("model loaded")
    button(page, "Load slow").click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Page of slow").click()
    expect(opened.value.locator("body")).to_contain_text('"path": "/"')
    page.get_by_role("button", name="Unload slow").click()
    swapper.wait_for("slow", state="stopped")


def test_with_a_key_under_a_prefix(serve, visit):
    swapper = serve({"a": llama(flags="-n 6 --temp 0")}, apiKeys=["open-sesame"], key="open-sesame")
    with prefixing_proxy(swapper.url, "/llm") as url:
        page = visit(url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        page.get_by_label("API key").fill("open-sesame")
        page.keyboard.press("Enter")
        page.get_by_label("Message").fill("Hello")
        expect(row(page, "a")).to_be_visible()
        page.keyboard.press("Enter")
        expect(page.locator("#chat-log .assistant")).to_have_text(
            swapper.chat("a", max_tokens=6).text
        )
        expect(page.locator("#log")).to_contain_text("a: loaded")
        page.close()


def test_names_and_log_lines_stay_text_among_a_hundred_models(serve, visit, gate):
    markup = "<img src=x onerror=alert(1)>"
    models = {f"family-{number}-Instruct-Q4_K_M": fake() for number in range(99)}
    swapper = serve(models | {markup: fake(f"--slots 1 --say '{markup}' --load-gate {gate}")})
    page = visit(swapper.url)
    expect(page.locator(".model")).to_have_count(100)
    page.get_by_role("button", name=f"Load {markup}").click()
    page.mouse.move(0, 0)
    expect(page.locator(".model").first.get_by_role("progressbar")).to_be_visible()
    gate.touch()
    swapper.chat(markup, headers={"x-swapper-session": markup})
    page.get_by_label("Whose log").select_option(markup)
    for panel in ("#log", "#timeline", "#memory", "#requests", "#sessions", "#models"):
        expect(page.locator(panel)).to_contain_text(markup)
    assert page.locator("main img").count() == 0
    check_layout(page, "many")
    page.get_by_label("Filter the models").fill("family-42")
    expect(page.locator(".model")).to_have_count(1)


def test_it_shows_the_nodes_of_a_cluster(visit, tmp_path):
    with contextlib.closing(Cluster(tmp_path, Nats(tmp_path / "nats"))) as cluster:
        door, other = cluster.start({}, {"a": llama()})
        door.chat("a")
        page = visit(door.url)
        expect(page.locator('#nodes [data-key="n1"]')).to_contain_text("aready")
        expect(row(page, "a")).to_contain_text("on n1")
        expect(page.locator("#requests")).to_contain_text("Sent to n1")
        check_layout(page, "cluster")
        other.stop(signal.SIGKILL)
        expect(page.locator('#nodes [data-key="n1"] .state')).to_have_text("silent")
        cluster.nats.process.kill()
        expect(page.locator("#nodes")).to_contain_text("NATS is not connected")
        page.close()


def test_metrics_dashboard_and_cli_agree_with_the_replies(serve, visit):
    swapper = serve({"a": llama("tiny-a"), "b": llama("tiny-b")})
    chats, replies = {name: [system(prose(name, 600))] for name in "ab"}, []
    for turn in range(3):
        for name, chat in chats.items():
            chat.append(user(f"Turn {turn}."))
            replies.append(swapper.chat(name, chat))
            chat.append(assistant(replies[-1].text))
    swapper.post("no-such-model")
    reused, evaluated = (
        sum(getattr(r, count) for r in replies) for count in ("reused", "evaluated")
    )

    families = text_string_to_metric_families(swapper.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name):
        return sum(sample.value for sample in samples if sample.name == f"swapper_{name}")

    status = json.loads(swapper.cli("status", "--json").stdout)
    assert (total("tokens_reused_total"), total("tokens_evaluated_total")) == (reused, evaluated)
    counts = (
        "requests_total",
        "loads_total",
        "time_to_first_token_seconds_count",
        "load_duration_seconds_count",
        "queue_wait_seconds_count",
    )
    assert [total(name) for name in counts] == [6] * 5
    assert (total("slots_total"), total("errors_total"), total("queue_depth")) == (4, 1, 0)
    assert total("snapshot_bytes") == status["snapshots"]["bytes"]
    assert total("snapshot_memory_bytes") > 0
    assert {sample.labels.get("model", "") for sample in samples} == {"a", "b", ""}
    assert all(model["average_reply_seconds"] > 0 for model in status["models"])
    assert f"{reused} reused, {evaluated} evaluated" in swapper.cli("status").stdout

    page = visit(swapper.url)
    expect(page.locator("#totals")).to_contain_text(f"{reused:,} of {reused + evaluated:,}")
    expect(page.locator("#totals")).to_contain_text("6 loads")
    expect(page.locator("#requests td:nth-child(6)")).to_have_text(
        [str(r.evaluated) for r in replies[::-1]]
    )


def test_it_shows_each_gpu_and_both_tiers_of_snapshots(serve, visit, gpus):
    models = {"big": fake("--vram 6000,2000"), "small": fake("--vram 0,3000"), "chat": llama()}
    huge = fake("--vram 9000 --parks vllm --enable-sleep-mode --remains 400", park="vllm")
    models = {"huge": huge} | models
    swapper = serve(models, budget="auto", env=gpus(12288, 8192), snapshots={"memory": "64MiB"})
    for name in models:
        swapper.chat(name)
        swapper.http.post(f"/api/models/unload/{name}").raise_for_status()
    swapper.chat("big")
    swapper.chat("small")
    page = visit(swapper.url)
    second = page.locator('#memory [data-key="cuda1"]')
    expect(second.locator("li")).to_have_text(["big 2000 MiB", "small 2.9 GiB"])
    big, small = (part.bounding_box()["width"] for part in second.locator(".meter span").all())
    assert small / big == pytest.approx(1.5, rel=0.02)
    expect(page.locator('[data-key="Snapshots in RAM"]')).to_contain_text("KiB of 64 MiB")
    expect(page.locator('[data-key="Snapshots on disk"]')).to_contain_text("0 MiB of 20.0 GiB")
    swapper.chat("huge")
    swapper.chat("big")
    first = page.locator('#memory [data-key="cuda0"]')
    expect(first.locator("li")).to_have_text(["huge 400 MiB (parked)", "big 5.9 GiB"])
    check_layout(page, "gpus")


def test_it_pulls_a_model_with_progress(serve, visit, newcomer):
    may_go_on = threading.Event()
    newcomer.hub.before_piece = lambda number: number < 2 or may_go_on.wait(60)
    page = visit(newcomer.serve(serve).url)
    page.get_by_label("Repository to pull").fill("acme/tiny-GGUF:Q9")
    button(page, "Pull").click()
    expect(page.locator("#pulls")).to_contain_text("It has: Q8_0")
    page.get_by_label("Repository to pull").fill(" acme/tiny-GGUF ")
    button(page, "Pull").click()
    expect(page.get_by_role("progressbar", name="Pulling acme/tiny-GGUF:Q8_0")).to_be_visible()
    check_layout(page, "pulling")
    may_go_on.set()
    expect(page.locator("#pulls")).to_contain_text("Pulled")
    expect(row(page, "acme/tiny-GGUF:Q8_0")).to_contain_text("stopped")


def test_a_user_sees_only_what_its_key_may_do(serve, visit):
    keys = ["admins-key", {"key": "kids-key", "name": "kids", "models": ["chat"]}]
    swapper = serve({"chat": llama(), "big": fake()}, apiKeys=keys, key="admins-key")
    swapper.chat("chat", "The admin's secret")
    swapper.chat("chat", "Why is the sky blue?", {"authorization": "Bearer kids-key"})
    sign_in(page := visit(swapper.url), "kids-key")
    expect(page.locator("#sessions .name")).to_have_text(["Why is the sky blue?"])
    expect(page.locator("#connection")).to_have_text("Live")
    labels = ["Sign out", "Forget", "Clear", "Send", "Stop"]
    expect(page.get_by_role("button").filter(has_text=re.compile(r"\w"))).to_have_text(labels)
    assert not any(word in page.content() for word in ("secret", '"big"', "INFO"))
    assert "not_allowed" not in swapper.log
    check_layout(page, "user")
