"""Kinds of fault that a new user could meet on the dashboard. Each kind has one swapper."""

import re
import signal
import threading

import pytest
from playwright.sync_api import expect

from tests.support.newcomer import gguf
from tests.support.pages import button, check_layout, row, sign_in
from tests.support.servers import assistant, fake, llama, user, wait_until
from tests.support.texts import prose

# Its replies begin within their reasoning, which a tiny model never ends.
REASONS = """{% for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% endfor %}{% if add_generation_prompt %}[assistant]<think>{% endif %}"""


@pytest.fixture
def phone(browser):
    """A tab on a touch screen. Its clock stands still, so a tap is never late."""
    size = {"width": 390, "height": 700}
    with browser.new_context(viewport=size, has_touch=True, is_mobile=True) as window:
        window.add_init_script("performance.now = () => window.elapsed ?? 0")
        yield window.new_page()


def middle_of(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def finished(page, count):
    expect(page.locator("#requests tbody tr")).to_have_count(count)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_wrong_thing_is_never_hit(serve, visit, phone, subtests, tmp_path):
    swapper = serve({f"m{number}": fake() for number in range(30)})
    page = visit(swapper.url)
    phone.goto(swapper.url)

    def aim_while_a_request_ends(tab, aim, hit):
        first_gate = tmp_path / f"gate{swapper.status()['totals']['requests']}"
        second_gate = first_gate.with_suffix(".second")
        with (
            swapper.stream("m0", gate=str(first_gate)) as first,
            swapper.stream("m0", gate=str(second_gate)) as second,
        ):
            cancels = tab.locator("#queue").get_by_role("button")
            expect(cancels).to_have_count(2)
            place = middle_of(cancels.first)
            aim(*place)
            first_gate.touch()
            first.rest()
            expect(cancels).to_have_count(1)
            hit(*place)
            with tab.expect_response("**/api/updates?*"):
                pass
            second_gate.touch()
            assert second.rest()[-1] == "[DONE]"

    def place_in_list(tab, name):
        return row(tab, name).bounding_box()["y"] - tab.locator("#models").bounding_box()["y"]

    with subtests.test("a mouse on Cancel"):
        aim_while_a_request_ends(page, page.mouse.move, page.mouse.click)
        expect(page.locator("#queue")).to_contain_text("This request has ended.")
    with subtests.test("a finger on its way to Cancel"):
        aim_while_a_request_ends(phone, lambda x, y: None, phone.touchscreen.tap)
        expect(phone.locator("#notice")).to_contain_text("nothing was done")
        button(phone, "Close").tap()

    with subtests.test("a long list stays where it was scrolled"):
        phone.evaluate("window.elapsed = 60000")
        page.set_viewport_size({"width": 1280, "height": 1400})  # with the timeline in view
        page.evaluate("models.scrollTo(0, 1000)")
        button(page, "Load m20").hover()
        place = button(page, "Load m20").bounding_box()
        button(phone, "Load m15").tap()
        for tab in (page, phone):
            expect(row(tab, "m15")).to_contain_text("ready")
        scrolled = [place_in_list(page, "m20"), place_in_list(phone, "m15")]
        for name in ("m27", "m25", "m26"):  # each adds a lane to the timeline above
            swapper.chat(name)
        for tab in (page, phone):
            expect(row(tab, "m26")).to_contain_text("ready")
        assert [place_in_list(page, "m20"), place_in_list(phone, "m15")] == pytest.approx(
            scrolled, abs=2
        )
        assert button(page, "Load m20").bounding_box() == pytest.approx(place, abs=2)
        expect(row(phone, "m15")).to_be_in_viewport()


def test_no_outcome_is_dropped(serve, visit, newcomer, subtests, gate, tmp_path):
    (template := tmp_path / "reasons.jinja").write_text(REASONS)
    thinker = llama(flags=f"--chat-template-file {template} -n 6 --temp 0")
    swapper = newcomer.serve(serve, {"thinker": thinker, "slow": fake()})
    page = visit(swapper.url)
    check_outcomes_of_pulls(page, newcomer.hub, subtests)
    page.get_by_label("Model to chat with").select_option("thinker")
    (newcomer.home / ".local/state/swapper/pauses").touch()  # so that no pause can be stored
    check_outcomes_of_actions(page, swapper, subtests, gate)


def check_outcomes_of_pulls(page, hub, subtests):
    hub.files |= {"tiny-Q4_0.gguf": gguf("tiny-b"), "tiny-Q5_0.gguf": gguf("tiny-b")[:500_000]}
    hub.files |= {"tiny-Q6_K.gguf": gguf("tiny-b", padding=1)}
    hub.wrong["tiny-Q4_0.gguf"] = gguf("tiny-b")[:-1] + b"!"
    may_answer = threading.Event()

    def pull(quant):
        page.get_by_label("Repository to pull").fill(f"acme/tiny-GGUF:{quant}")
        page.keyboard.press("Enter")
        return page.locator("#pulls .item", has_text=quant).first

    with subtests.test("two names while the hub is slow, and a failure beside a success"):
        hub.commit_of = lambda revision: may_answer.wait(60) and hub.commit
        with page.expect_event("requestfailed"):  # the page has stopped waiting for the reply
            failing = pull("Q4_0")
            working = pull("Q8_0")
        expect(working).to_contain_text("Asking the hub")
        may_answer.set()
        expect(failing.locator(".bad")).to_contain_text("does not match")
        expect(working).to_contain_text("Pulled")
    may_answer.set()

    with subtests.test("a file that can't be served"):
        expect(pull("Q5_0")).to_contain_text("can't be served")

    with subtests.test("a stop while the hub is slow"):
        may_send = threading.Event()
        hub.before_piece = lambda number: may_send.wait(60)
        slow = pull("Q6_K")
        wait_until(lambda: hub.downloads[-1][0] == "tiny-Q6_K.gguf")
        expect(slow).to_contain_text("0 MiB of")
        slow.get_by_role("button").click()
        expect(slow).to_contain_text("Stopping")
        may_send.set()
        expect(slow).to_contain_text("was stopped")
        expect(page.locator("#pulls .item")).to_have_count(4)
        check_layout(page, "pulls")
    may_send.set()


def check_outcomes_of_actions(page, swapper, subtests, gate):
    with subtests.test("a reply that is only reasoning, and is cut"):
        said = swapper.chat("thinker", "Why?", max_tokens=6).json["choices"][0]["message"]
        say(page, "Why?")
        expect(page.locator("#chat-log")).to_contain_text("reached its limit")
        expect(page.locator("#chat-log").get_by_text(said["reasoning_content"])).to_be_visible()

    with swapper.stream("slow", gate=str(gate)):
        with page.expect_event("requestfailed"):  # the page has stopped waiting for the reply
            button(page, "Load thinker").click()
        with page.expect_event("requestfailed"):
            button(page, "Pause").click()
        gate.touch()
    with subtests.test("a late refusal, and a late warning"):
        expect(page.locator("#notice")).to_contain_text("A restart will undo this")
        expect(page.locator("#notice")).to_contain_text("swapper is paused")

    with subtests.test("a message that is refused"):
        say(page, "A long message")
        expect(page.locator("#chat-log .bad")).to_contain_text("paused")
        expect(page.get_by_label("Message")).to_have_value("A long message")

    with subtests.test("what was said of a pause ends with it"):
        swapper.http.post("/api/resume").raise_for_status()
        expect(page.locator("#notice")).to_be_hidden()


def test_each_conversation_is_listed_once_and_as_it_was_last_used(serve, visit, subtests):
    swapper = serve({"a": llama(), "twin": llama(), "many": fake("--slots 110")})
    page = visit(swapper.url)
    rows = page.locator("#sessions .item")
    opening = prose(1, 600)

    def listed():
        wait_until(lambda: not swapper.status()["running"])
        found = swapper.http.get("/api/sessions").json()["sessions"]
        return [(s["id"], s["model"], s["tokens"], s["last_used"]) for s in found]

    with subtests.test("two chats that open alike"):
        swapper.chat("a", f"{opening} One")
        swapper.chat("a", f"{opening} Two")
        expect(rows).to_have_count(2)
        rows.first.get_by_role("button").click()
        expect(rows).to_have_count(1)
        page.mouse.move(0, 0)

    chat = [user(prose(2, 400))]
    chat += [assistant(swapper.chat("a", chat).text), user("Go on")]
    swapper.chat("a", chat)
    swapper.unload()
    swapper.chat("a", prose(3, 300))
    swapper.chat("a", chat)  # the same again, which needs no save
    before = listed()
    with subtests.test("a save, and another chat that starts from its snapshot"):
        swapper.unload()
        assert listed() == before
        assert swapper.chat("a", f"{prose(2, 400)[:200]} And more").cache == "seeded"
        assert listed()[1:] == before

    with subtests.test("a twin model that goes on with one"):
        before = listed()
        chat += [assistant(swapper.chat("a", chat).text), user("And then?")]
        swapper.chat("twin", chat)
        assert sorted(found[0] for found in listed()) == sorted(found[0] for found in before)
        expect(rows.first).to_contain_text("twin")
        expect(rows).to_have_count(len(before))

    with subtests.test("those past the newest 100"):
        page.close()  # which spares it the drawing of each
        for number in range(100):
            swapper.chat("many", f"{number} is my number")
        page = visit(swapper.url)
        rows = page.locator("#sessions .item")
        page.get_by_label("Search the conversations").fill("TWIN")
        expect(rows).to_have_count(1)
        page.get_by_label("Search the conversations").fill("")
        button(page, "Show older ones").click()
        expect(rows).to_have_count(100 + len(before))
        rows.last.get_by_role("button").click()
        expect(rows).to_have_count(99 + len(before))

    with subtests.test("a restart"):
        swapper.http.post("/api/pause").raise_for_status()
        page.close()
        before = listed()
        swapper.restart()
        assert listed() == before


def test_it_is_never_stale_while_it_says_live(serve, visit, newcomer, subtests, gate):
    boss = {"key": "boss-key", "name": "boss", "role": "admin"}
    keys = [boss, {"key": "anns-key", "name": "ann", "role": "admin"}]
    models = {"a": llama(), "slow": fake()}
    swapper = serve(models, env=newcomer.env, apiKeys=keys, key="boss-key")
    swapper.chat("a", prose(1, 300))
    swapper.chat("a", prose(2, 300), {"authorization": "Bearer anns-key"})
    swapper.unload()
    sign_in(page := visit(swapper.url), "anns-key")
    finished(page, 2)

    def reload(**changes):
        swapper.write_config(swapper.config | changes)
        swapper.http.post("/api/reload").raise_for_status()

    with subtests.test("a reload"):
        reload(models=models | {"a": llama("tiny-b")})
        expect(page.locator("#sessions")).to_contain_text("unusable")
    with subtests.test("a pull in a terminal"):
        assert newcomer.cli("pull", "acme/tiny-GGUF").returncode == 0
        expect(row(page, "acme/tiny-GGUF:Q8_0")).to_be_visible()
    with subtests.test("a new role"):
        reload(apiKeys=[boss, {"key": "anns-key", "name": "ann", "role": "user"}])
        finished(page, 1)
        expect(page.locator("#log")).to_be_empty()
    with subtests.test("a shutdown"):
        with swapper.stream("slow", gate=str(gate)):
            swapper.process.send_signal(signal.SIGTERM)
            expect(page.locator("#connection")).to_have_text("Shutting down")
            gate.touch()
        expect(page.locator("#stale")).to_contain_text("swapper has shut down")


def test_a_long_history_is_drawn_whole_and_over_a_slow_line(serve, visit, subtests, gate):
    gate.touch()
    swapper = serve({"a": fake(), "broken": fake(f"--fail-while {gate}")})
    page = visit(swapper.url)

    with subtests.test("a load that fails"):
        assert swapper.http.post("/api/models/load/broken").status_code >= 500
        expect(page.locator("#timeline .unloadable").first).to_have_attribute(
            "title", re.compile("failed to load")
        )
    with subtests.test("Fit takes in a load"):

        def later(route):
            news = route.fetch().json()
            news["status"]["now"] += 100
            route.fulfill(json=news)

        page.route("**/api/updates?*", later)
        expect(page.locator("#timeline .axis span").first).to_have_text(re.compile("116 s|min"))
        page.unroute_all(behavior="wait")

    page.close()
    for _ in range(250):
        swapper.chat("a")
    page = visit(swapper.url)
    with subtests.test("more than 200 requests of a model"):
        page.get_by_label("Time shown").select_option("3600")
        finished(page, 100)
        bars = page.locator('#timeline [data-key="a"] .call')
        titles = bars.evaluate_all("bars => bars.map((bar) => bar.title)")
        counts = (re.search(r"(\d+) requests", title) for title in titles)
        assert sum(int(found[1]) if found else 1 for found in counts) == 250
    with subtests.test("a slow line"):
        line = {"offline": False, "latency": 0, "uploadThroughput": -1}
        session = page.context.new_cdp_session(page)
        session.send("Network.enable")
        # For these 250 requests, it is slower than 1.5 Mbit/s for 1,000.
        session.send("Network.emulateNetworkConditions", line | {"downloadThroughput": 30_000})
        page.reload()
        finished(page, 100)


def test_the_chat_offers_what_the_key_can_chat_with(serve, visit, subtests):
    models = {"vectors": llama(flags="--embeddings"), "a": fake(), "b": fake()}
    keys = ["boss-key", {"key": "kids-key", "models": ["any"]}]
    selectors = {"any": {"strategy": "warm", "targets": ["a", "b"]}}
    swapper = serve(models, selectors=selectors, defaultModel="b", apiKeys=keys, key="boss-key")
    sign_in(page := visit(swapper.url), "boss-key")
    with subtests.test("the default, and no embedder"):
        expect(page.locator("#chat-model")).to_have_value("b")
        expect(page.locator("#chat-model option")).to_have_text(["a", "any", "b"])
    button(page, "Sign out").click()
    sign_in(page, "kids-key")
    with subtests.test("a key that has only a selector"):
        expect(page.locator("#chat-model option")).to_have_text(["any"])
        say(page, "Hello")
        expect(page.locator("#chat-log .assistant")).to_have_text("xxx")


def test_it_works_on_a_phone_and_by_keyboard(serve, visit, phone, subtests, gate):
    waits = {"setParams": {"gate": str(gate)}}
    models = {"a": fake("--slots 2", filters=waits)} | {f"m{n}": fake() for n in range(10)}
    swapper = serve(models)
    page = visit(swapper.url)
    expect(row(page, "a")).to_be_visible()

    def press(locator):
        locator.focus()
        page.keyboard.press("Enter")

    def has_focus(selector):
        expect(page.locator(f"{selector}:focus-within")).to_have_count(1)

    with subtests.test("the chat is a few keys away"):
        for key in [*["Tab"] * 5, "Enter"]:
            page.keyboard.press(key)
        expect(page.get_by_label("Message")).to_be_focused()
    with subtests.test("one's own cancel, and the focus after it"):
        say(page, "One")
        expect(page.locator("#chat-log .assistant")).to_have_text("x")
        press(page.locator("#queue").get_by_role("button"))
        expect(page.locator("#chat-log p").last).to_have_text("Cancelled.")
    with subtests.test("the focus after Cancel"):
        finished(page, 1)
        has_focus("#queue")
    with subtests.test("the focus after Stop"):
        say(page, "Two")
        expect(page.locator("#chat-log .assistant")).to_have_text(["x", "x"])
        press(button(page, "Stop"))
        finished(page, 2)
        has_focus("#chat")
    with subtests.test("the timeline's figures"):
        press(button(page, "Earlier in the timeline"))
        expect(page.locator("#timeline-readout")).to_contain_text("a request of")
    gate.touch()
    swapper.chat("a", prose(1, 100), {"x-swapper-session": "work"})
    with subtests.test("the focus after Forget"):
        press(button(page, "Forget work"))
        expect(button(page, "Forget work")).to_have_count(0)
        has_focus("#sessions")

    page.close()
    phone.goto(swapper.url)
    finished(phone, 3)
    with subtests.test("the timeline's figures on a phone"):
        phone.touchscreen.tap(*middle_of(phone.locator("#timeline .band.starting").first))
        expect(phone.locator("#timeline-readout")).to_contain_text(re.compile(r" · a · "))
    with subtests.test("the cache result on a phone"):
        phone.locator("#requests").scroll_into_view_if_needed()
        expect(phone.locator("#requests td:last-child").first).to_be_in_viewport(ratio=1)
    with subtests.test("a pause on a phone"):
        phone.get_by_label("Message").scroll_into_view_if_needed()
        swapper.http.post("/api/pause").raise_for_status()
        expect(phone.locator("#paused")).to_be_in_viewport()
