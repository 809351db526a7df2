"""Explicit stickiness, tagged slots, and looking at sessions."""

import json

import yaml

from tests.support.servers import MODELS, ROOT, fake, llama, system, user
from tests.support.texts import prose

LORA = f"--lora {MODELS / 'tiny-lora.gguf'}"


def session(name):
    return {"x-swapper-session": name}


def tag(name):
    return {"x-swapper-tag": name}


def test_a_session_stays_in_its_slot_whatever_the_prompt(serve):
    swapper = serve({"a": llama()})
    mine = swapper.chat("a", prose(0, 100), session("mine")).slot
    for number in range(1, 7):
        assert swapper.chat("a", prose(100 + number, 100)).slot != mine
        assert swapper.chat("a", prose(number, 100), session("mine")).slot == mine
    theirs = swapper.chat("a", prose(6, 100), {"cookie": "swapper_session=theirs"})
    assert (theirs.slot != mine, theirs.cache, theirs.evaluated) == (True, "seeded", 1)


def test_a_session_does_not_wait_for_its_busy_slot(serve, gate):
    swapper = serve({"a": fake("--slots 2")})
    with swapper.stream("a", headers=session("s"), gate=str(gate)) as stream:
        assert swapper.chat("a", headers=session("s")).slot != stream.headers["x-swapper-slot"]


def test_the_cookie_is_handed_out_only_when_asked_for(serve):
    assert "set-cookie" not in serve({"a": llama()}).chat("a").headers
    swapper = serve({"a": llama()}, sessionCookie=True)
    first, second = swapper.chat("a", prose(1, 100)), swapper.chat("a", prose(2, 100))
    assert first.headers["set-cookie"].startswith("swapper_session=")
    assert "set-cookie" not in second.headers
    assert first.slot == second.slot


def test_a_clients_own_id_does_not_let_a_title_request_wipe_the_chat(serve):
    swapper, hint = serve({"a": llama()}), {"x-openwebui-chat-id": "7"}
    chat = swapper.chat("a", prose(1, 400), hint)
    assert swapper.chat("a", "Give this chat a title.", hint).slot != chat.slot
    assert swapper.chat("a", prose(1, 400), hint).cache == "slot"


def test_tagged_requests_keep_to_their_slots_and_others_keep_off(serve, threads):
    swapper = serve({"a": llama(slotTags={"batch": {"slots": [2, 3]}})})

    def slots_used(headers, route="/v1/chat/completions"):
        bodies = [swapper.body("a", prose(number, 80)) for number in range(12)]
        replies = threads.map(lambda b: swapper.http.post(route, json=b, headers=headers), bodies)
        return {reply.headers["x-swapper-slot"] for reply in replies}

    assert slots_used(tag("batch")) == {"2", "3"}
    assert slots_used({"cookie": "swapper_tag=batch"}, "/v1/messages") == {"2", "3"}
    assert slots_used({}) == {"0", "1"}
    refusal = swapper.post("a", headers=tag("nope"))
    assert (refusal.status_code, "batch" in refusal.json()["error"]["message"]) == (404, True)

    swapper.http.put("/api/models/a/slots/0/tags", json={"tags": ["vip"]}).raise_for_status()
    assert (slots_used(tag("vip")), slots_used({})) == ({"0"}, {"1"})
    assert swapper.http.delete("/api/models/a/slots/0/tags").json() == {"id": 0, "tags": []}
    assert [slot["tags"] for slot in swapper.model("a")["slots"]] == [[], [], ["batch"], ["batch"]]
    assert swapper.http.put("/api/models/a/slots/9/tags", json={"tags": []}).status_code == 404


def test_one_tags_backlog_holds_up_no_other(serve, threads, gate):
    swapper = serve({"a": fake("--slots 2", slotTags={"batch": {"slots": [1]}})})
    with swapper.stream("a", headers=tag("batch"), gate=str(gate)):
        threads.submit(swapper.post, "a", headers=tag("batch"))
        swapper.wait_for("a", queued=1)
        assert swapper.chat("a").slot == "0"


def test_lora_tags_take_turns_in_one_slot(serve, bare):
    scales = {"plain": 0.0, "half": 0.5}
    tags = {name: {"lora": [{"id": 0, "scale": scale}]} for name, scale in scales.items()}
    swapper = serve({"a": llama(flags=f"{LORA} -np 1", slotTags=tags), "other": llama("tiny-b")})
    chat, reference = [system(prose(1, 300)), user("Hi")], bare(flags=LORA)

    def is_answer_of(name, text):
        lora = [{"id": 0, "scale": scales.get(name, 1.0)}]
        return reference.agrees("a", chat, text, lora=lora, cache_prompt=False)

    names = [*scales, ""]  # with no tag, the adapter applies in full
    for round_number in range(3):
        for name in names:
            reply = swapper.chat("a", chat, tag(name))
            assert [other for other in names if is_answer_of(other, reply.text)] == [name]
            assert round_number == 0 or reply.evaluated == 1
        if round_number:
            swapper.chat("other")
    body = swapper.body("a", chat[1:], system=chat[0]["content"])
    reply = swapper.http.post("/v1/messages", json=body, headers=tag("half")).json()
    assert is_answer_of("half", reply["content"][0]["text"])


def test_a_model_with_an_adapter_gets_its_cache_back_in_a_fresh_slot(serve):
    swapper = serve({"a": llama(flags=LORA), "other": llama("tiny-b")})
    swapper.chat("a", prose(1, 300))
    swapper.chat("other")
    assert swapper.chat("a", prose(1, 300)).evaluated == 1


def test_the_control_vector_example_serves_each_mood_as_a_model(serve, bare):
    example = (ROOT / "configs/control-vectors.yaml").read_text()
    example = example.replace("/models/base.gguf", str(MODELS / "tiny-a.gguf"))
    example = example.replace("/models/cheerful.gguf", str(MODELS / "tiny-control-vector.gguf"))
    swapper = serve(**yaml.safe_load(example))
    moods = swapper.config["models"]
    answers = {mood: swapper.chat("chat", prose(1, 200), tag(mood)).text for mood in moods}
    assert len(set(answers.values())) == 3
    assert answers["neutral"] == bare().chat("a", prose(1, 200)).text


def test_sessions_can_be_listed_and_forgotten(serve):
    swapper = serve({"a": llama(), "b": llama("tiny-b")}, apiKeys=["alice", "bobby"], key="alice")
    swapper.chat("a", prose(1, 300), session("work/1 é".encode()))
    swapper.chat("b", prose(2, 300))
    in_slot, on_disk = json.loads(swapper.cli("sessions", "list", "--json").stdout)
    assert (in_slot["model"], in_slot["slot"], in_slot["bytes"]) == ("b", 0, 0)
    assert (on_disk["session"], on_disk["slot"], on_disk["bytes"] > 0) == ("work/1 é", None, True)
    assert "work/1 é" in swapper.cli("sessions", "list").stdout
    assert "No conversation" in swapper.cli("sessions", "list", SWAPPER_API_KEY="bobby").stdout
    assert swapper.cli("sessions", "forget", in_slot["id"], SWAPPER_API_KEY="bobby").returncode == 1

    forgotten = swapper.cli("sessions", "forget", "work/1 é", in_slot["id"])
    assert forgotten.stdout == "Forgot 2 sessions.\n"
    assert list(swapper.snapshot_dir.glob("*/*")) == []
    assert swapper.chat("b", prose(2, 300)).reused == 0
    assert swapper.chat("a", prose(1, 300)).reused == 0


def test_a_conversation_is_shown_to_its_own_key_from_a_slot_or_a_snapshot(serve):
    keys = [{"key": "anns-key", "name": "ann"}, {"key": "boss-key", "role": "admin"}]
    swapper = serve({"a": llama("tiny-hybrid")}, apiKeys=keys, key="anns-key")
    boss = {"authorization": "Bearer boss-key"}
    question = f"Two\nlines \x1b[2J é {prose(1, 200)}"
    reply = swapper.chat("a", [system("Be brief."), user(question)], session("work/1"))
    said = [("system", "Be brief."), ("user", question), ("assistant", reply.text)]

    def shown(name):
        found = json.loads(swapper.cli("sessions", "show", name, "--json").stdout)
        return found, [(message["role"], message["text"]) for message in found["messages"]]

    in_slot, messages = shown("work/1")
    assert (in_slot["slot"], messages) == (0, said)
    printed = swapper.cli("sessions", "show", in_slot["id"]).stdout
    assert "\n2. user\n    Two\n    lines \\x1b[2J é " in printed
    swapper.restart()
    stored, messages = shown(in_slot["id"])
    assert (stored["slot"], messages, swapper.loads()) == (None, said, 0)

    path = f"/api/sessions/{stored['id']}"
    assert swapper.http.get(path, headers=boss).status_code == 404
    assert swapper.http.get(f"{path}?key=ann", headers=boss).status_code == 403
    swapper.http.delete(path).raise_for_status()
    assert "There is no session" in swapper.cli("sessions", "show", stored["id"]).stderr


def test_without_keys_a_conversation_is_shown_only_on_its_own_machine(serve):
    swapper = serve({"a": fake("--slots 1")})
    swapper.chat("a", "A question.", session("s"))
    assert swapper.http.get("/api/sessions/s").json()["messages"][0]["text"] == "A question."
    refused = swapper.http.get("/api/sessions/s", headers={"x-forwarded-for": "192.0.2.1"})
    assert (refused.status_code, "own machine" in refused.text) == (403, True)
