"""What a newcomer can tell from the page alone, here under a reverse proxy's prefix."""

import contextlib
import re
import sqlite3
import time

from playwright.sync_api import expect

from swapper.service.usage import tables
from swapper.service.usage.figures import Figures
from tests.support.pages import button, check_layout, sign_in
from tests.support.prefixing import prefixing_proxy
from tests.support.servers import fake, llama, system, user, wait_until
from tests.support.texts import prose

KEYS = [{"key": f"{name}s-key", "name": name} for name in ("ann", "bo")]
KEYS[0]["role"] = "admin"
BO = {"authorization": "Bearer bos-key"}


def add_earlier_request(swapper, key, days_ago, **figures):
    at = time.time() - days_ago * 86400
    when = {"at": at, "day": time.strftime("%Y-%m-%d", time.localtime(at))}
    words = {"model": "old", "route": "/v1/chat/completions", "error": None, "cache": "slot"}
    request = Figures(**dict.fromkeys(Figures._fields, 0) | when | words | figures)
    (file,) = (swapper.folder / "state/swapper/usage").glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(file)) as history, history:
        (number,) = history.execute("SELECT number FROM keys WHERE name = ?", [key]).fetchone()
        tables.add_requests(history, [(number, request)])


def test_it_tells_who_used_most_why_a_turn_was_slow_and_what_broke_a_cache(
    serve, visit, threads, gate, subtests
):
    swapper = serve({"a": llama(), "slow": fake()}, apiKeys=KEYS, key="anns-key")
    swapper.chat("a", [system(f"{prose(1, 300)} It is Monday."), user("Hi")])
    with swapper.stream("slow", headers=BO, gate=str(gate)):
        changed = [system(f"{prose(1, 300)} It is Friday."), user("Hi")]
        waiting = threads.submit(swapper.chat, "a", changed)
        wait_until(lambda: any(entry["seconds"] > 1 for entry in swapper.status()["queue"]))
        gate.touch()
    waiting.result()
    wait_until(lambda: len(swapper.http.get("/api/usage?by=key").json()["rows"]) == 2)
    saved = {"saved_by_cache": 600_000, "saved_by_evaluating_ahead": 180_000}
    add_earlier_request(swapper, "bo", 3, tokens_reused=40_000, queue=9000, **saved)
    add_earlier_request(swapper, "ann", 20, tokens_evaluated=900_000, queue=1000)

    with prefixing_proxy(swapper.url, "/llm") as url:
        page = visit(url)
        readings = []
        page.on("request", lambda request: "api/usage" in request.url and readings.append(request))
        sign_in(page, "anns-key")
        keys = page.locator("#usage-keys .name")

        with subtests.test("who used the most tokens last week"):
            expect(page.locator("#usage-summary")).to_contain_text("bo used the most tokens, 98%")
            expect(keys).to_have_text(["bo", "ann"])
            expect(page.locator("#usage-days .column")).to_have_count(7)
            button(page, "Earlier day").focus()
            for _ in range(4):
                page.keyboard.press("ArrowLeft")
            expect(page.locator("#usage-readout")).to_contain_text("40K tokens · 40K reused")
            check_layout(page, "usage")

        with subtests.test("the other measures, with no new reading"):
            first_model = page.locator("#usage-models li").first
            page.get_by_label("Mean wait").check()
            expect(first_model).to_contain_text(re.compile(r"old.*9\.0 s waiting"))
            page.get_by_label("Time saved").check()
            expect(first_model).to_contain_text("10 min by the cache · 3 min by evaluating ahead")
            for _ in range(2):
                with page.expect_response("**/api/updates?*"):
                    pass
            assert len(readings) == 3

        with subtests.test("another period"):
            page.get_by_label("Tokens", exact=True).check()
            page.get_by_label("Period").select_option("30")
            expect(keys).to_have_text(["ann", "bo"])
            expect(page.locator("#usage-days .column")).to_have_count(30)
            check_layout(page, "month")

        with subtests.test("why a turn was slow, and which words broke its cache"):
            page.get_by_label("Which requests").select_option("changed")
            request = page.locator("#requests tbody tr")
            expect(request).to_contain_text('s waiting for "slow" to finish 1 reply')
            expect(request.locator("del")).to_have_text("Monday")
            expect(request.locator("ins")).to_have_text("Friday")

        with subtests.test("a user sees only its own"):
            button(page, "Sign out").click()
            sign_in(page, "bos-key")
            expect(keys).to_have_text(["bo"])
        page.close()
