"""The dashboard in real Chromium, against real swaps. SCREENSHOTS=FOLDER keeps pictures."""

import contextlib
import json
import os

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import Cluster, Nats
from tests.support.prefixing import prefixing_proxy
from tests.support.servers import assistant, fake, llama, system, user
from tests.support.texts import prose


@pytest.fixture
def visit(browser):
    """Opens a page. A script error, or a request to anywhere else, fails the test."""
    pages, problems = [], []

    def visit(url, width=1280):
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or problems.append(r.url))
        page.goto(f"{url}/")
        pages.append(page)
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []


def check_layout(page, name):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for scheme in ("light", "dark") if "SCREENSHOTS" in os.environ else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(
                path=f"{os.environ['SCREENSHOTS']}/{name}-{width}-{scheme}.png", full_page=True
            )


def row(page, name):
    return page.locator(f'#models [data-key="{name}"]')


def test_it_shows_a_parked_model_and_a_pause(serve, visit):
    swapper = serve({"big": fake("--parks vllm", park="vllm"), "other": fake()})
    swapper.chat("big")
    swapper.chat("other")
    page = visit(swapper.url)
    expect(row(page, "big")).to_contain_text('Parked, as "other" needs its place.')
    check_layout(page, "parked")
    swapper.http.post("/api/pause").raise_for_status()
    expect(page.locator("#paused")).to_contain_text("swapper is paused")
    swapper.http.post("/api/resume").raise_for_status()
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
        ["0work · 328", "1empty", "2empty", "3empty · #batch"]
    )
    expect(page.locator("#memory")).to_contain_text("600 MiB of 1024 MiB budget")

    with swapper.stream("slow", gate=str(gate)) as stream:
        waiting = threads.submit(swapper.chat, "a", prose(1, 300))
        expect(page.locator("#queue")).to_contain_text('Waiting for "slow" to finish 1 reply')
        expect(page.locator('#timeline [data-key="slow"] .band.draining')).to_be_visible()
        page.locator("#queue .item", has_text="Generating").get_by_role("button").click()
        assert stream.rest()[-1]["error"]["code"] == "cancelled"
    assert waiting.result().evaluated == 1
    expect(page.locator("#requests tbody tr").first).to_contain_text("restored")
    expect(page.locator("#requests")).to_contain_text("no earlier prompt starts the same way")
    for part in (".band.starting", ".band.ready", ".wait", ".restore", ".prompt", ".generation"):
        expect(page.locator(f'#timeline [data-key="a"] {part}').last).to_be_attached()

    page.get_by_role("button", name="Forget work").click()
    expect(page.locator("#sessions")).not_to_contain_text("work")
    page.get_by_label("Whose log").select_option("a")
    expect(page.locator("#log")).to_contain_text("model loaded")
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
        door, _ = cluster.start({}, {"a": llama()})
        door.chat("a")
        page = visit(door.url)
        expect(page.locator('#nodes [data-key="n1"]')).to_contain_text("aready")
        expect(row(page, "a")).to_contain_text("on n1")
        expect(page.locator("#requests")).to_contain_text("sent to n1")
        check_layout(page, "cluster")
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
