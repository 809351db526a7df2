"""Promise 4, with a bare server that never swaps as the reference."""

import random

import pytest

from tests.support.servers import assistant, fake, llama, system, user, wait_until
from tests.support.texts import prose

SHARED = system(prose("shared", 300))


def with_other(flags="", name="tiny-a", **keys):
    return {"a": llama(name, flags, **keys), "other": llama("tiny-b")}


def test_after_each_swap_only_the_new_tail_is_evaluated(serve, bare):
    swapper = serve({"a": llama("tiny-a"), "b": llama("tiny-b")})
    references = {"a": bare("tiny-a"), "b": bare("tiny-b")}
    for turn in range(4):
        for name, reference in references.items():
            messages = [system(prose(name, 700)), user(f"{turn}: what comes next?")]
            ours, theirs = swapper.chat(name, messages), reference.chat(name, messages)
            assert (ours.text, ours.evaluated) == (theirs.text, theirs.evaluated)
            assert turn == 0 or ours.evaluated < 40
    assert swapper.loads() == 8


@pytest.mark.parametrize("flags", ["-c 2048", "-c 4096 -np 2", "-c 2048 -np 1"])
def test_more_conversations_than_slots(serve, bare, flags):
    swapper, reference = serve(with_other(flags)), bare(flags=flags)
    chats = [[SHARED] for _ in range(7)]
    ours = theirs = 0
    for turn in range(4):
        for number, chat in enumerate(chats):
            chat.append(user(prose(f"{number} {turn}", 60)))
            reply, expected = swapper.chat("a", chat), reference.chat("a", chat)
            assert reply.text == expected.text
            assert reply.cache in (
                ("restored", "slot") if turn else ("seeded",) if number else ("miss",)
            )
            assert reply.evaluated < 100 or (turn, number) == (0, 0)
            ours, theirs = ours + reply.evaluated, theirs + expected.evaluated
            chat.append(assistant(reply.text))
        swapper.chat("other")
    print(f"evaluated: {ours} against {theirs}")
    assert ours <= theirs


def test_conversations_that_overflow_the_pool_wait_and_keep_their_caches(serve, bare, threads):
    swapper, reference = serve(with_other()), bare()

    def converse(number):
        chat, replies = [system(prose(number, 650))], []
        for turn in range(4):
            chat.append(user(prose(f"{number} {turn}", 40)))
            replies.append((list(chat), swapper.chat("a", chat, max_tokens=24)))
            chat.append(assistant(replies[-1][1].text))
        return replies

    for replies in list(threads.map(converse, range(8))):
        assert all(reply.evaluated < 80 for _, reply in replies[1:])
        for chat, reply in replies:
            assert reference.agrees("a", chat, reply.text)


def test_a_sibling_is_seeded_and_overwrites_nothing(serve):
    swapper = serve(with_other())
    chat = [SHARED, user("Tell me about rivers.")]
    first = swapper.chat("a", chat)
    sibling = swapper.chat("a", [SHARED, user("What is a rocket?")])
    assert (sibling.cache, sibling.reused > 300, sibling.slot != first.slot) == (
        "seeded",
        True,
        True,
    )
    back = swapper.chat("a", [*chat, assistant(first.text), user("More.")])
    assert (back.cache, back.slot) == ("slot", first.slot)
    assert swapper.chat("a", [system("Nothing in common."), user("Hi")]).cache == "miss"


def test_edits_branches_and_prompts_that_change_in_the_middle(serve):
    swapper = serve(with_other())
    opening = [SHARED, user(prose(1, 200)), assistant("Fine.")]
    file = prose(2, 600)
    original = [*opening, user(file), assistant("Seen."), user("Change it.")]
    swapper.chat("a", original)
    swapper.chat("other")

    edited = swapper.chat("a", [*opening, user(file[:400] + "#" + file[400:]), *original[4:]])
    assert (edited.cache, edited.reused > 900) == ("restored", True)
    swapper.wait_for_log(r"prompt changed in message 4")
    swapper.chat("other")
    assert swapper.chat("a", original).evaluated == 1  # the first branch is still there


@pytest.mark.parametrize("seed", range(3))
def test_random_chats_edits_swaps_and_restarts(serve, bare, seed):
    rng = random.Random(seed)
    swapper, reference = serve(with_other()), bare()
    chats, ours, theirs = [], 0, 0
    for step in range(60):
        move = rng.choices(
            ["new", "continue", "edit", "regenerate", "branch", "swap", "restart"],
            [3, 10, 3, 2, 2, 4, 0.5],
        )[0]
        if move == "swap":
            swapper.chat("other")
            continue
        if move == "restart":
            swapper.restart()
            continue
        text = user(prose(f"{seed} {step}", rng.randrange(20, 120)))
        if move == "new" or not chats:
            chats.append(chat := [system(prose(rng.randrange(2), 250)), text])
        else:
            chat = rng.choice(chats)
            if move == "branch":
                chats.append(chat := list(chat))
            if move in ("edit", "branch") or len(chat) > 16:
                del chat[rng.randrange(1, len(chat), 2) :]
            if move == "regenerate" and len(chat) > 2:
                chat.pop()
            else:
                chat.append(text)
        reply, expected = swapper.chat("a", chat), reference.chat("a", chat)
        assert reply.text == expected.text or reference.agrees("a", chat, reply.text)
        ours, theirs = ours + reply.evaluated, theirs + expected.evaluated
        chat.append(assistant(reply.text))
    print(f"evaluated: {ours} against {theirs}")
    assert ours <= theirs


TURNS = {
    "/v1/messages": lambda text: {"system": text[0], "messages": [user(text[1])], "max_tokens": 4},
    "/v1/responses": lambda text: {
        "instructions": text[0],
        "input": text[1],
        "max_output_tokens": 4,
    },
    "/v1/completions": lambda text: {"prompt": "".join(text), "max_tokens": 4},
    "/completion": lambda text: {"prompt": "".join(text), "n_predict": 4},
    "/infill": lambda text: {"input_prefix": text[0], "input_suffix": text[1], "n_predict": 4},
}


@pytest.mark.parametrize("path", TURNS)
def test_every_route_gets_its_cache_back(serve, path):
    swapper = serve(with_other())
    for ending in ("One.", "Two."):
        body = {"model": "a", **TURNS[path]([prose(1, 800), ending])}
        reply = swapper.http.post(path, json=body).raise_for_status().json()
        swapper.chat("other")
    usage = reply.get("usage", {})
    reused = (
        reply.get("timings", {}).get("cache_n")
        or usage.get("cache_read_input_tokens")
        or usage["input_tokens_details"]["cached_tokens"]
    )
    assert reused >= 800


def test_several_choices_cost_no_other_conversation_its_cache(serve):
    swapper = serve(with_other("-c 4096"))
    chats = [[user(prose(number, 300))] for number in range(4)]
    answers = [swapper.chat("a", chat).text for chat in chats]
    assert len(swapper.chat("a", prose(9, 100), n=3).json["choices"]) == 3
    assert swapper.post("a", n=9).status_code == 400
    again = [swapper.chat("a", chat) for chat in chats]
    assert [(reply.text, reply.evaluated) for reply in again] == [(text, 1) for text in answers]


def test_a_clients_own_slot_and_cache_settings(serve):
    swapper = serve(with_other())
    first = swapper.chat("a", prose(1, 300), id_slot=2)
    assert first.slot == "2"
    assert swapper.chat("a", prose(2, 300), id_slot=6).slot == "2"  # it wraps, as in the server
    moved = swapper.chat("a", prose(1, 300), id_slot=1)
    assert (moved.slot, moved.evaluated, moved.text) == ("1", 1, first.text)
    uncached = swapper.chat("a", prose(1, 300), cache_prompt=False)
    assert (uncached.cache, uncached.reused) == ("miss", 0)


def test_a_refused_request_leaves_the_cache_alone(serve):
    swapper = serve(with_other("-np 1"))
    chat = [SHARED, user("Hi")]
    swapper.chat("a", chat)
    assert swapper.post("a", [*chat, assistant("Yes?"), user("x" * 3000)]).status_code == 400
    unreadable = [*chat, assistant("Yes?"), user("Go.") | {"tool_calls": [1]}]
    assert swapper.post("a", unreadable).status_code == 500
    swapper.chat("other")
    assert swapper.chat("a", chat).evaluated == 1


@pytest.mark.parametrize("snapshots", [True, False])
def test_api_keys_share_nothing(serve, snapshots):
    swapper = serve(
        with_other("-np 1"), apiKeys=["alice", "bobby"], key="alice", snapshots=snapshots
    )
    alice, bobby = (
        {"x-swapper-session": "s"},
        {"x-swapper-session": "s", "authorization": "Bearer bobby"},
    )
    swapper.chat("a", [SHARED, user("Hi")], alice)
    assert swapper.chat("a", [SHARED, user("Hi")], bobby).reused == 0
    assert swapper.chat("a", [SHARED, user("Hi")], bobby).evaluated == 1
    body = {"model": "a", "system": prose(5, 300), "messages": [user("Hi")], "max_tokens": 4}
    for headers in (alice, bobby):
        usage = swapper.http.post("/v1/messages", json=body, headers=headers).json()["usage"]
        assert usage["cache_read_input_tokens"] < 20
    if snapshots:
        swapper.chat("other")
        assert swapper.chat("a", [SHARED, user("Hi")], alice).evaluated == 1


def test_a_request_that_overflowed_the_pool_runs_again_alone(serve, threads, gate, tmp_path):
    swapper = serve({"a": fake("--slots 2")})
    with swapper.stream("a", gate=str(gate)) as stream:
        retried = threads.submit(
            swapper.chat, "a", fault="overflow first", mark=str(tmp_path / "m")
        )
        wait_until(
            lambda: any("other slots" in r["waiting_for"] for r in swapper.status()["queue"])
        )
        gate.touch()
        stream.rest()
    assert retried.result().text
