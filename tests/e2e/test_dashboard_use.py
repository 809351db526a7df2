"""The dashboard as people really use it: in many tabs, with double clicks, and with no server."""

import re
import signal

from playwright.sync_api import expect

from tests.support.pages import PasswordPrompt, button, check_layout, row, sign_in
from tests.support.servers import assistant, fake, free_port, llama, user, wait_until
from tests.support.texts import prose


def test_models_with_one_command_have_their_own_conversations(serve, visit):
    swapper, chat = serve({"a": llama(), "b": llama()}), prose(1, 300)
    swapper.chat("a", chat)
    swapper.unload()
    page = visit(swapper.url)
    sessions = page.locator("#sessions .item .quiet")
    expect(sessions).to_have_text([re.compile("^a · ")])
    assert swapper.chat("b", chat, max_tokens=3).cache == "restored"
    expect(sessions).to_have_text([re.compile("^b · "), re.compile("^a · ")])
    page.locator("#sessions button").first.click()
    expect(sessions).to_have_text([re.compile("^a · ")])


def test_ten_tabs_stay_live(serve, visit):
    swapper = serve({"a": fake()})
    pages = [visit(swapper.url) for _ in range(10)]
    button(pages[-1], "Load a").click()
    for page in pages:
        expect(row(page, "a")).to_contain_text("ready")
        expect(page.locator("#log")).to_contain_text("a: loaded")


def test_it_says_when_its_figures_are_stale_and_recovers(serve, visit):
    args = ["serve", "--config", "swapper.yaml", "--listen", f"127.0.0.1:{free_port()}"]
    swapper = serve({"a": fake()}, args=args)
    swapper.chat("a")
    page = visit(swapper.url)
    for harm, mend in (
        (
            lambda: swapper.process.send_signal(signal.SIGSTOP),
            lambda: swapper.process.send_signal(signal.SIGCONT),
        ),
        (swapper.stop, swapper.start),
    ):
        expect(page.locator("#requests tbody tr")).to_have_count(1)
        harm()
        expect(page.locator("#stale")).to_contain_text("These figures are from")
        page.locator(".model button").first.click()
        expect(page.locator("#notice")).to_contain_text("swapper does not answer")
        mend()
        expect(page.locator("#connection")).to_have_text("Live")
        expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#requests")).to_have_text("No request has finished yet.")
    expect(page.locator("#log")).not_to_contain_text("a: loaded")


def test_a_load_that_must_wait_is_asked_for_once_and_can_be_cancelled(serve, visit, gate):
    swapper = serve({"a": fake(), "b": fake()})
    with swapper.stream("a", gate=str(gate)):
        page = visit(swapper.url)
        expect(button(page, "Load b")).to_be_visible()
        for _ in range(6):
            button(page, "Load b").dispatch_event("click")
        waiting = page.locator("#queue .item", has_text="Waiting for")
        expect(button(page, "Load b")).to_be_disabled()
        button(page, "Load b").dispatch_event("click")
        assert swapper.model("b")["queued"] == 1
        waiting.get_by_role("button").click()
        swapper.wait_for("b", queued=0)


def test_only_stop_ends_a_reply_in_the_chat(serve, visit, gate):
    swapper = serve({"a": fake(filters={"setParams": {"gate": str(gate), "max_tokens": 3}})})
    page = visit(swapper.url)
    page.get_by_label("Message").fill("One")
    button(page, "Send").dblclick()
    expect(page.locator("#chat-log .assistant")).to_have_text("x")
    page.get_by_label("Message").fill("Two")
    page.keyboard.press("Enter")
    gate.touch()
    said = page.locator("#chat-log .user, #chat-log .assistant")
    expect(said).to_have_text(["One", "xxx"])
    expect(button(page, "Send")).to_be_enabled()
    gate.unlink()
    page.keyboard.press("Enter")
    expect(said).to_have_text(["One", "xxx", "Two", "x"])
    button(page, "Stop").click()
    expect(page.locator("#chat-log p").last).to_have_text("Stopped.")


def test_nothing_moves_under_the_pointer(serve, visit):
    swapper = serve({f"m{number}": fake() for number in range(12)})
    page = visit(swapper.url)
    button(page, "Load m3").hover()
    before = row(page, "m3").get_by_role("button").first.bounding_box()
    page.mouse.dblclick(before["x"] + 5, before["y"] + 5, delay=100)
    expect(row(page, "m3")).to_contain_text("ready")
    assert abs(button(page, "Unload m3").bounding_box()["y"] - before["y"]) < 1
    swapper.chat("m7")
    expect(row(page, "m7")).to_contain_text("ready")
    after = button(page, "Load m3").bounding_box()
    assert all(abs(after[side] - before[side]) < 1 for side in before)
    assert swapper.loads() == 2


def test_signing_out_or_losing_the_key_leaves_nothing_on_the_page(serve, visit):
    swapper = serve({"a": fake()}, apiKeys=["first-key", "second-key"], key="first-key")
    page = visit(swapper.url)
    for key in ("first-key", "second-key"):
        sign_in(page, key)
        expect(row(page, "a")).to_be_visible()
        expect(page.locator("#chat-log p")).to_have_count(0)
        page.get_by_label("Message").fill("My secret")
        page.keyboard.press("Enter")
        expect(page.locator("#chat-log .assistant")).not_to_be_empty()
        if key == "first-key":
            button(page, "Sign out").click()
        else:
            swapper.write_config(swapper.config | {"apiKeys": ["first-key"]})
            swapper.http.post("/api/reload").raise_for_status()
        expect(page.get_by_label("API key")).to_be_visible()
        assert "My secret" not in page.content()


def test_signing_out_also_takes_back_the_password_of_a_models_page(serve, visit):
    args = ["serve", "--config", "swapper.yaml", "--listen", f"127.0.0.1:{free_port()}"]
    swapper = serve({"a": fake()}, apiKeys=["admins-key"], key="admins-key", args=args)
    page, second_tab, other = (visit(swapper.url) for _ in range(3))
    prompt, dashboards_prompt = PasswordPrompt(other), PasswordPrompt(page)
    paths = ("/upstream/a/health", "/api/sessions", "/v1/models", "/metrics")
    fetch_sessions = "fetch('../api/sessions').then((reply) => reply.status)"

    def statuses():
        return {other.goto(swapper.url + path).status for path in paths}

    def sign_in_everywhere():
        swapper.chat("a")
        for tab in (page, second_tab):
            sign_in(tab, "admins-key")
            expect(row(tab, "a")).to_be_visible()
        prompt.password = "admins-key"
        assert (statuses(), prompt.password) == ({200}, None)

    sign_in_everywhere()
    with page.expect_navigation():
        button(page, "Sign out").click()
    expect(page.locator("#connection")).to_have_text("Not signed in")
    assert dashboards_prompt.count == 0
    assert page.evaluate(fetch_sessions) == 401
    assert statuses() == {401}
    expect(second_tab.get_by_label("API key")).to_be_visible()
    page.context.clear_cookies()  # the browser no longer has the password at all
    assert statuses() == {401}
    assert swapper.http.get("/api/sessions", auth=("", "admins-key")).status_code == 200

    sign_in_everywhere()
    second_tab.close()
    swapper.stop()
    with page.expect_event("requestfailed", lambda request: request.is_navigation_request()):
        button(page, "Sign out").click()
    page.close()
    swapper.start()
    assert statuses() == {401}


def test_a_cancelled_reply_is_no_error_and_shows_what_its_slot_holds(serve, visit):
    swapper = serve({"a": llama(flags="-c 32768")}, snapshots={"memory": 0})
    page = visit(swapper.url)
    with swapper.stream("a", prose(1, 300), max_tokens=30_000):
        page.locator("#queue").get_by_role("button").click()
        expect(page.locator("#requests td").last).to_have_text("Cancelled")
    expect(page.locator("#totals")).to_contain_text("0 errors · 1 cancelled")
    wait_until(lambda: not any(slot["busy"] for slot in swapper.model("a")["slots"]))
    slots = swapper.http.get("/upstream/a/slots").json()
    held = max(slot.get("n_prompt_tokens", 0) for slot in slots)
    expect(page.locator("#sessions")).to_contain_text(f"· {held:,} tokens" if held else "at most")


def test_a_conversation_shows_its_opening_time_size_and_place(serve, visit):
    swapper = serve({"a": llama(), "b": llama("tiny-b")})
    chat = [user("Plan a <b>trip</b>\nto Rome"), assistant("Yes."), user("Go on")]
    swapper.chat("a", chat)
    page = visit(swapper.url)
    session = page.locator("#sessions .item", has_text="Plan a <b>trip</b> to Rome")
    expect(session).to_contain_text(re.compile(r"a · just now · \d+ tokens · loaded in slot \d"))
    expect(page.locator("#requests td").last).to_contain_text("Read from the start")
    swapper.chat("a", chat)
    expect(page.locator("#requests tr td:last-child").first).to_have_text("Still loaded")
    swapper.chat("b")
    expect(session).to_contain_text(re.compile(r"tokens · \d+ KiB in RAM"))
    check_layout(page, "conversations")
    swapper.http.post("/api/pause")
    expect(session).to_contain_text(re.compile(r"tokens · \d+ KiB on disk"))


def test_the_link_to_a_models_page_loads_nothing_and_its_notice_closes(serve, visit):
    swapper = serve({"a": fake(), "b": fake()})
    swapper.chat("a")
    page = visit(swapper.url)
    page.get_by_label("Page of b").click(force=True)
    expect(page.locator("#notice")).to_contain_text("That may unload another model")
    assert swapper.states() == {"a": "ready", "b": "stopped"}
    button(page, "Close").click()
    expect(page.locator("#notice")).to_be_hidden()


def test_long_names_are_whole_and_the_filter_ignores_spaces(serve, visit):
    names = [f"Qwen3.5-Coder-30B-A3B-Instruct-abliterated-UD-{end}" for end in ("Q4_K", "Q8_0")]
    swapper = serve({name: fake() for name in names})
    for name in names:
        swapper.chat(name)
    page = visit(swapper.url)
    expect(page.locator("#timeline .name")).to_have_text(names)
    expect(page.locator("#requests tbody tr")).to_have_count(2)
    for cell in page.locator("#timeline .name, #requests td").all():
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    page.get_by_label("Filter the models").fill(" q8_0 ")
    expect(page.locator(".model .name")).to_have_text(names[1:])
    check_layout(page, "names")


def test_new_log_lines_leave_a_selection_alone(serve, visit):
    swapper = serve({"a": fake()})
    page = visit(swapper.url)
    expect(page.locator("#log")).to_contain_text("is listening")
    page.evaluate("t = log.firstChild; getSelection().setBaseAndExtent(t, 9, t, 13)")
    swapper.chat("a")
    expect(page.locator("#log")).to_contain_text("a: loaded")
    assert page.evaluate("getSelection().toString()") == "INFO"
