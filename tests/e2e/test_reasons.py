"""Every large miss has its true reason, and its owner can see what has changed."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import agents, scripted
from tests.support.builds import IS_OLD
from tests.support.pages import check_layout
from tests.support.servers import (
    SEES_MESSAGES,
    assistant,
    fake,
    llama,
    system,
    user,
    wait_until,
)
from tests.support.texts import prose

KEEPS_REASONING = "{%- if loop.index0 > ns.last_query_index %}", "{%- if true %}"
ANN, BOSS = ({"authorization": f"Bearer {key}"} for key in ("anns-key", "boss-key"))
NEW = {"x-swapper-session": "new"}
KEYS = [{"key": "anns-key", "name": "ann"}, {"key": "boss-key", "name": "boss", "role": "admin"}]


def tool(name, description="It does a thing."):
    schema = {"type": "object", "properties": {"cmd": {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def scripted_model(folder, write=scripted.qwen_3_5, **model):
    write(folder / "a.gguf", *agents.TOOL, **model)
    return {"a": llama(folder / "a.gguf", "-c 16384 -np 1")}


def first_of_turn(swapper, agent, question):
    """The record of a turn's first request."""
    agent.ask(question)
    last = swapper.last_request()["id"]
    records = swapper.http.get("/api/requests").json()["requests"]
    return next(found for found in records if found["id"] == last + 1 - len(agent.evaluated))


REASONING_MODELS = {
    "Qwen 3": {"write": scripted.qwen_3},
    "Qwen 3.5, dense": {"layers": "dense"},
    "Qwen 3.5, hybrid": {},
}


@pytest.mark.parametrize("kind", REASONING_MODELS)
def test_the_turn_after_a_tool_loop_is_put_down_to_the_template(serve, tmp_path, kind):
    swapper = serve(scripted_model(tmp_path, **REASONING_MODELS[kind]), ahead=False)

    def check(agent, first_reply):
        record = first_of_turn(swapper, agent, "And again.")
        assert record["tokens_evaluated"] > 600
        cause = "the chat template drops the reasoning of earlier turns"
        if IS_OLD:  # which doesn't tell what its template keeps
            cause = "the chat template lays out earlier turns differently"
        assert record["reason"] == f"{cause}, from message {first_reply} on"
        place = record["difference"]
        assert (place["message"], place["role"]) == (first_reply, "assistant")

    for seed, dialect in enumerate(reversed(agents.DIALECTS)):
        agent = dialect(swapper, seed=seed)
        agent.ask("Look around.")
        check(agent, 3)
    swapper.unload()
    check(agent, 7)
    swapper.restart()
    check(agent, 11)
    if kind != "Qwen 3":  # whose template then loses only the reply
        agent = agents.Agent(swapper, seed="silent", sends_reasoning=False)
        agent.ask("Look around.")
        check(agent, 3)
    assert "Look" not in swapper.log


# On the old build, a hybrid's only slot can't work ahead.
@pytest.mark.parametrize("layers", ["dense"] if IS_OLD else ["dense", "hybrid"])
def test_work_ahead_leaves_no_false_reason(serve, tmp_path, layers):
    swapper = serve(scripted_model(tmp_path, layers=layers))
    agent = agents.Agent(swapper)

    def wait_for_work_ahead(turns):
        wait_until(lambda: swapper.status()["totals"]["tokens_ahead"] > 700 * turns)

    agent.ask("Look around.")
    wait_for_work_ahead(1)
    record = first_of_turn(swapper, agent, "And again.")
    assert (record["reason"], record["difference"]) == ("", None)
    assert record["tokens_evaluated"] < 30
    assert swapper.status()["totals"]["tokens_ahead_used"] > 600

    wait_for_work_ahead(2)
    del agent.history[-1]
    agent.step()
    assert (swapper.last_reason(), agent.evaluated[-1] < 30) == ("", True)

    wait_for_work_ahead(3)
    agent.history[-4:] = []
    reason = first_of_turn(swapper, agent, "And once more.")["reason"]
    assert reason == "prompt changed in message 6, which was edited"


def test_reasoning_that_the_template_keeps_is_the_clients_to_lose(serve, tmp_path):
    template = scripted.QWEN_3_5.read_text().replace(*KEEPS_REASONING)
    swapper = serve(scripted_model(tmp_path, layers="dense", template=template), ahead=False)
    agent = agents.Agent(swapper)
    agent.ask("Look around.")
    record = first_of_turn(swapper, agent, "And again.")
    assert (record["reason"], record["difference"]) == ("", None)

    def reason_with(reasoning):
        agent.history[1]["reasoning_content"] = reasoning
        return first_of_turn(swapper, agent, "So??")["reason"]

    assert reason_with("Stare.") == "the client changed the reasoning of message 3"
    assert reason_with("") == "the client left out the reasoning of message 3"


def history(seed):
    call = {"name": "run", "arguments": '{"cmd": "ls", "dir": "/"}'}
    return [
        system(f"Today is Monday. {prose(seed, 300)}"),
        user(prose(f"{seed} 2", 150)),
        assistant("") | {"tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": prose(f"{seed} 4", 150)},
        assistant(prose(f"{seed} 5", 150)),
        user(prose(f"{seed} 6", 150)),
        assistant(prose(f"{seed} 7", 150)),
        user(prose(f"{seed} 8", 150)),
    ]


def replaced(chat, number, old, new):
    message = json.loads(json.dumps(chat[number - 1]).replace(old, new, 1))
    return [*chat[: number - 1], message, *chat[number:]]


TOOLS = [tool("run"), tool("read")]
NEW_TOOLS = {
    "the tool definitions were dropped": None,
    "1 tool was added": [*TOOLS, tool("write")],
    "1 tool was removed": TOOLS[:1],
    "the tools were reordered": TOOLS[::-1],
    "a tool's definition changed": [TOOLS[0], tool("read", "It does more.")],
}
EDITS = {  # the message that it names, and how a chat is changed
    "the system prompt changed": (1, lambda chat: replaced(chat, 1, "Monday", "Friday")),
    "the system prompt was removed": (1, lambda chat: chat[1:]),
    "a tool call's arguments were reordered in message 3": (
        3,
        lambda chat: replaced(
            chat, 3, r"\"cmd\": \"ls\", \"dir\": \"/\"", r"\"dir\": \"/\", \"cmd\": \"ls\""
        ),
    ),
    "prompt changed in message 4, a tool's result that was shortened": (
        4,
        lambda chat: replaced(chat, 4, chat[3]["content"], "[cleared]"),
    ),
    "prompt changed in message 6, which was edited": (
        6,
        lambda chat: replaced(chat, 6, chat[5]["content"][-20:], "#"),
    ),
    "2 messages were removed, from message 3 on": (3, lambda chat: chat[:2] + chat[4:]),
    "message 6 was inserted": (6, lambda chat: [*chat[:5], user("Mind."), *chat[5:]]),
    "message 6 was moved to 8": (6, lambda chat: [*chat[:5], *chat[6:], chat[5]]),
    "the history was compacted, from message 2 on": (
        2,
        lambda chat: [chat[0], user("We have looked around."), *chat[6:]],
    ),
    "it is a new conversation, which differs from another in message 2": (
        2,
        lambda chat: [chat[0], user("Something else.")],
    ),
}


def test_each_change_is_named_and_shown(serve, tmp_path):
    swapper = serve(scripted_model(tmp_path, layers="dense"))

    def after(seed, edit, tools):
        chat = history(seed)
        swapper.chat("a", chat, tools=TOOLS)
        swapper.chat("a", edit(chat), tools=tools)
        record = swapper.last_request()
        swapper.http.delete("/api/sessions").raise_for_status()
        assert record["difference"]["before"] != record["difference"]["after"]
        return record["reason"], record["difference"]["message"], record["difference"]["role"]

    for reason, tools in NEW_TOOLS.items():
        assert after(reason, list, tools) == (reason, None, "tools")
    for reason, (number, edit) in EDITS.items():
        assert after(reason, edit, TOOLS) == (
            reason,
            number,
            edit(history(reason))[number - 1]["role"],
        )

    swapper.chat("a", history(1))
    swapper.unload()
    swapper.chat("a", replaced(history(1), 1, "Today", "Now it"))
    record = swapper.last_request()
    assert (record["cache"], record["reason"]) == ("miss", "the system prompt changed")
    assert record["difference"]["before"].startswith("Today is Monday.")
    assert record["difference"]["after"].startswith("Now it is Monday.")


def test_a_template_that_changes_by_itself_is_named(serve, tmp_path):
    (template := tmp_path / "template").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if loop.index == 2 %}{{ mood }}{% endif %}{% endfor %}<assistant>"
    )
    swapper = serve({"a": llama(flags=f"--chat-template-file {template}")})
    chat = [
        system(prose(1, 300)),
        user(prose(2, 100)),
        assistant(prose(3, 100)),
        user(prose(4, 400)),
    ]
    swapper.chat("a", chat[:2], chat_template_kwargs={"mood": "glad"})
    swapper.chat("a", chat, chat_template_kwargs={"mood": "glad"})
    swapper.chat("a", chat, chat_template_kwargs={"mood": "sad"})
    cause = "the chat template lays out the same messages differently"
    assert swapper.last_reason() == f"{cause}, from message 3 on"


def test_a_hybrid_says_how_far_it_had_to_go_back(serve):
    swapper = serve({"a": llama("tiny-hybrid", f"-c 4096 -np 1 {SEES_MESSAGES}")})
    chat = [system(prose(1, 200))]
    for number in (2, 4):
        chat.append(user(prose(number, 500)))
        swapper.chat("a", chat)
        chat.append(assistant(prose(number + 1, 400)))
    swapper.chat("a", [*replaced(chat, 3, chat[2]["content"][-20:], "#"), user("Go on.")])
    record = swapper.last_request()
    assert record["tokens_reused"] < 800
    assert record["reason"] == (
        "prompt changed in message 3, which was edited, "
        "and the model had no checkpoint there, so it went back to message 3"
    )


def test_a_reply_that_was_cut_is_no_fault_of_the_template(serve):
    swapper = serve({"a": llama()})
    chat = [user(prose(1, 300))]
    with swapper.stream("a", chat, max_tokens=1500):
        pass
    wait_until(lambda: not any(slot["busy"] for slot in swapper.model("a")["slots"]))
    swapper.chat("a", [*chat, assistant("Well"), user(prose(2, 400))])
    assert "template" not in swapper.last_reason()


SECRET = "<img src=x onerror=alert(1)>\x1b[2J\u202e"


def make_difference(swapper, seed, headers=None):
    for day in ("Monday", SECRET):
        swapper.chat(
            "a", [system(f"{prose(seed, 100)} {day} {prose(1, 400)}"), user("Hi")], headers
        )
    wait_until(lambda: not swapper.status()["running"])


def differences(swapper, headers=None, route="/api/requests"):
    records = swapper.http.get(route, headers=headers).json()["requests"]
    return [record["difference"] for record in records if record.get("difference")]


def test_only_its_own_key_sees_a_difference_and_only_until_it_is_forgotten(serve):
    swapper = serve({"a": llama()}, apiKeys=KEYS, key="anns-key", logFormat="json")
    make_difference(swapper, 1)
    (found,) = differences(swapper)
    assert (found["message"], found["role"]) == (1, "system")
    assert ("Monday" in found["before"], SECRET in found["after"]) == (True, True)
    assert max(len(found["before"]), len(found["after"])) <= 200
    assert differences(swapper, route="/api/updates") == [found]

    shown = swapper.cli("requests", "--misses", "--last", "1").stdout
    assert ("the system prompt changed" in shown, "Monday" in shown) == (True, True)
    assert (r"\x1b[2J\u202e" in shown, "\x1b" in shown) == (True, False)
    assert json.loads(swapper.cli("requests", "--json").stdout)[-1]["difference"] == found

    for route in ("/api/requests", "/api/updates", "/api/status", "/metrics", "/logs"):
        assert "Monday" not in swapper.http.get(route, headers=BOSS).raise_for_status().text
    with swapper.http.stream("GET", "/api/live") as live:
        assert "Monday" not in next(live.iter_lines())
    assert "Monday" not in swapper.log

    later, earlier = (found["id"] for found in swapper.http.get("/api/sessions").json()["sessions"])
    swapper.http.delete("/api/sessions", headers=BOSS).raise_for_status()
    assert differences(swapper) == [found]
    swapper.http.delete(f"/api/sessions/{earlier}").raise_for_status()  # which it quotes too
    assert differences(swapper) == []
    swapper.http.delete(f"/api/sessions/{later}").raise_for_status()

    for seed, path in enumerate(("/api/sessions/work", "/api/sessions"), start=2):
        make_difference(swapper, seed, {"x-swapper-session": "work"})
        assert differences(swapper)
        swapper.http.delete(path).raise_for_status()
        assert differences(swapper) == []

    make_difference(swapper, 4)
    assert differences(swapper)
    for keys in (KEYS[1:], KEYS):
        swapper.write_config(swapper.config | {"apiKeys": keys})
        swapper.http.post("/api/reload", headers=BOSS).raise_for_status()
    assert differences(swapper) == []


def test_a_running_request_quotes_nothing_that_is_forgotten_meanwhile(serve, gate):
    swapper = serve({"a": fake("--slots 2")})
    chat = [system(f"Monday {prose(1, 400)}"), user("Hi")]
    for is_forgotten in (False, True):
        swapper.chat("a", chat, {"x-swapper-session": "old"})
        with swapper.stream(
            "a", replaced(chat, 1, "Monday", "Friday"), NEW, gate=str(gate)
        ) as stream:
            assert swapper.status()["running"][0]["reason"] == "the system prompt changed"
            if is_forgotten:
                swapper.http.delete("/api/sessions/old").raise_for_status()
            gate.touch()
            stream.rest()
        assert (swapper.last_request()["difference"] is None) == is_forgotten
        gate.unlink()
        swapper.http.delete("/api/sessions").raise_for_status()


def test_forgetting_on_one_node_erases_a_difference_on_another(cluster):
    door, worker = cluster.start({}, {"a": llama()})
    make_difference(door, 1)
    wait_until(lambda: differences(worker))
    assert (differences(door), "Monday" in json.dumps(door.status())) == ([], False)
    door.http.delete("/api/sessions").raise_for_status()
    assert differences(worker) == []


def test_without_keys_only_its_own_machine_sees_it_and_the_page_shows_it_as_text(serve, visit):
    swapper = serve({"a": llama()})
    make_difference(swapper, 1)
    for route in ("/api/requests", "/api/updates"):
        assert differences(swapper, {"x-forwarded-for": "192.0.2.1"}, route) == []

    page = visit(swapper.url)
    expect(page.locator("#requests del")).to_have_text("Monday")
    expect(page.locator("#requests ins")).to_contain_text(r"onerror=alert(1)>\u001b[2J\u202e")
    expect(page.locator("#requests img")).to_have_count(0)
    swapper.http.delete("/api/sessions").raise_for_status()
    expect(page.locator("#requests")).not_to_contain_text("Monday")
    expect(page.locator("#requests tbody tr")).to_have_count(2)


def test_the_timeline_shows_work_ahead_and_its_use(serve, tmp_path, visit):
    swapper = serve(scripted_model(tmp_path, layers="dense"))
    page = visit(swapper.url)
    agent = agents.Agent(swapper)
    agent.ask("Look around.")
    expect(page.locator("#timeline .call.ahead").first).to_have_attribute(
        "title", re.compile(r"evaluated \d+ tokens ahead in ")
    )
    agent.ask("And now??")
    swapper.last_request()
    used = swapper.status()["totals"]["tokens_ahead_used"]
    words = f"{used} of its tokens had been evaluated ahead"
    expect(page.locator("#timeline .call.helped")).to_have_attribute("title", re.compile(words))
    expect(page.locator("#requests tbody tr").first).to_contain_text(words)
    expect(page.locator("#done-ahead")).to_contain_text(f"evaluated ahead, {used} used")
    agent.system = f"Today is Friday. {agent.system}"
    agent.ask("And now??")
    expect(page.locator("#requests ins")).to_have_text("Today is Friday.")
    check_layout(page, "ahead")
