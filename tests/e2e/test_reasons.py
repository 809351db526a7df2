"""Every large miss has its true reason, and its owner can see what has changed."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import scripted
from tests.support.servers import (
    ROOT,
    SEES_MESSAGES,
    assistant,
    fake,
    llama,
    system,
    user,
    wait_until,
)
from tests.support.texts import prose

TEMPLATES = ROOT / ".local/llama.cpp-1.0.0/source/models/templates"
OPENING = "<|im_start|>assistant\n"
KEEPS_REASONING = "{%- if loop.index0 > ns.last_query_index %}", "{%- if true %}"
ANN, BOSS = ({"authorization": f"Bearer {key}"} for key in ("anns-key", "boss-key"))
NEW = {"x-swapper-session": "new"}
KEYS = [{"key": "anns-key", "name": "ann"}, {"key": "boss-key", "name": "boss", "role": "admin"}]


def tool(name, description="It does a thing."):
    schema = {"type": "object", "properties": {"cmd": {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def qwen_3_5(path, *, hybrid, edit=("", "")):
    call = ["Look.", "\n</think>\n\n", "<tool_call>\n", "<function=run>\n"]
    call += ["<parameter=cmd>\nls\n</parameter>\n", "</function>\n</tool_call>"]
    done = ["Seen.\n</think>\n\n", "Done."]
    template = (TEMPLATES / "Qwen3.5-4B.jinja").read_text().replace(*edit)
    scripted.write(path, template, f"{OPENING}<think>\n", call, done, hybrid=hybrid)
    return llama(path, "-c 16384 -np 1")


def qwen_3(path):
    call = ["<think>\nLook.\n</think>\n\n", "<tool_call>\n"]
    call += ['{"name": "run", "arguments": {"cmd": "ls"}}', "\n</tool_call>"]
    template = (TEMPLATES / "Qwen-Qwen3-0.6B.jinja").read_text()
    scripted.write(path, template, OPENING, call, ["<think>\nSeen.\n</think>\n\n", "Done."])
    return llama(path, "-c 16384 -np 1")


def tool_loop(swapper, chat, *, sends_reasoning=True):
    """One turn: a call, its long result, and an answer. Returns the record of its first request."""
    records = []
    for _ in range(2):
        reply = swapper.chat("a", chat, tools=[tool("run")], max_tokens=99).json
        records.append(swapper.last_request())
        message = reply["choices"][0]["message"]
        if not sends_reasoning:
            del message["reasoning_content"]
        chat.append(message)
        for call in message.get("tool_calls", ()):
            result = prose(len(chat), 1500)
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    assert chat[-1]["content"] == "Done."
    return records[0]


REASONING_MODELS = {
    "Qwen 3": qwen_3,
    "Qwen 3.5, dense": lambda path: qwen_3_5(path, hybrid=False),
    "Qwen 3.5, hybrid": lambda path: qwen_3_5(path, hybrid=True),
}


@pytest.mark.parametrize("kind", REASONING_MODELS)
def test_the_turn_after_a_tool_loop_is_put_down_to_the_template(serve, tmp_path, kind):
    swapper = serve({"a": REASONING_MODELS[kind](tmp_path / "a.gguf")})
    for sends_reasoning in (True,) if kind == "Qwen 3" else (True, False):
        chat = [system(prose(sends_reasoning, 600)), user("Look around.")]
        tool_loop(swapper, chat, sends_reasoning=sends_reasoning)
        for upset in (None, swapper.unload, swapper.restart):
            first_reply = len(chat) - 2
            if upset:
                upset()
            chat.append(user("And again."))
            record = tool_loop(swapper, chat, sends_reasoning=sends_reasoning)
            assert record["tokens_evaluated"] > 1500
            assert record["reason"].startswith("the chat template "), upset
            assert record["reason"].endswith(f", from message {first_reply} on"), upset
            place = record["difference"]
            assert (place["message"], place["role"]) == (first_reply, "assistant")
    assert "Look" not in swapper.log


def test_reasoning_that_the_template_keeps_is_the_clients_to_lose(serve, tmp_path):
    swapper = serve({"a": qwen_3_5(tmp_path / "a.gguf", hybrid=False, edit=KEEPS_REASONING)})
    chat = [system(prose(1, 600)), user("Look around.")]
    tool_loop(swapper, chat)
    chat.append(user("And again."))
    record = tool_loop(swapper, chat)
    assert (record["reason"], record["difference"]) == ("", None)

    def reason_with(reasoning):
        changed = [*chat[:2], chat[2] | {"reasoning_content": reasoning}, *chat[3:], user("So?")]
        swapper.chat("a", changed, tools=[tool("run")])
        return swapper.last_reason()

    assert reason_with("") == "the client left out the reasoning of message 3"
    assert reason_with("Stare.") == "the client changed the reasoning of message 3"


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
    "it is a new conversation, which leaves another in message 2": (
        2,
        lambda chat: [chat[0], user("Something else.")],
    ),
}


def test_each_change_is_named_and_shown(serve, tmp_path):
    swapper = serve({"a": qwen_3_5(tmp_path / "a.gguf", hybrid=False)})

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
    expect(page.locator("#requests del")).to_contain_text("Monday")
    expect(page.locator("#requests ins")).to_contain_text(r"onerror=alert(1)>\u001b[2J\u202e")
    expect(page.locator("#requests img")).to_have_count(0)
    swapper.http.delete("/api/sessions").raise_for_status()
    expect(page.locator("#requests")).not_to_contain_text("Monday")
    expect(page.locator("#requests tbody tr")).to_have_count(2)
