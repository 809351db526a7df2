"""Models and commands that make snapshots hard: each gets the most reuse that it can."""

import pytest

from tests.support.builds import IS_OLD, NEW, OLD
from tests.support.servers import (
    MODELS,
    SEES_MESSAGES,
    assistant,
    llama,
    llama_command,
    system,
    user,
    wait_until,
)
from tests.support.texts import image, prose

OTHER = {"other": llama("tiny-b")}
# A restored window goes back to the start of the edited message, and a live one to the edit itself.
SLACK = {"tiny-a": 0, "tiny-hybrid": 0, "tiny-windowed": 32}
THINKING_TEMPLATE = (
    "{% for m in messages %}[{{ m['role'] }}]{{ m['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant](thinking...){% endif %}"
)


def converse(swapper, reference, seeds=(1,), retell=lambda text: text, between=None):
    """Three rounds with a swap after each. Gives the tokens evaluated after the first."""
    chats, evaluated = [[system(prose(seed, 600))] for seed in seeds], []
    for turn in range(3):
        for chat in chats:
            chat.append(user(f"Turn {turn}."))
            reply = swapper.chat("a", chat)
            assert reference.agrees("a", chat, reply.text)
            evaluated += [reply.evaluated] * (turn > 0)
            chat.append(assistant(retell(reply.text)))
        between() if between else swapper.chat("other")
    return evaluated


@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-windowed"])
@pytest.mark.parametrize(
    ("retell", "most"), [(str, 27), (lambda text: "Retold.", 38)], ids=["as it was", "retold"]
)
def test_caches_that_cannot_be_rewound(serve, bare, name, retell, most):
    swapper = serve({"a": llama(name, "-np 1"), **OTHER})
    assert max(converse(swapper, bare(name), seeds=(1, 2), retell=retell)) <= most


def test_a_hybrid_whose_template_drops_the_opening_of_a_reply(serve, bare, tmp_path):
    (tmp_path / "template").write_text(THINKING_TEMPLATE)
    flags = f"--chat-template-file {tmp_path / 'template'}"
    swapper = serve({"a": llama("tiny-hybrid", flags), **OTHER})
    ours = converse(swapper, bare("tiny-hybrid", flags))
    if IS_OLD:
        assert max(ours) < 60
    else:  # its files keep the checkpoints, so nothing is cut back
        never_swapped = bare("tiny-hybrid", flags)
        assert ours == converse(never_swapped, bare("tiny-hybrid", flags), between=lambda: None)


@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-windowed"])
def test_checkpoints_replace_the_servers_ram_cache(serve, bare, name):
    command = llama_command(name, "-np 1").replace("llama-server", str(NEW))
    opening = [system(prose(1, 1200)), user("First."), assistant("Yes.")]
    counts = []
    for server in (serve({"a": {"cmd": command}}), bare(command=command)):
        server.chat("a", [*opening, user(prose(2, 100))])
        server.chat("a", "Give this chat a title.")
        counts.append(server.chat("a", [*opening, user(prose(3, 100))]).evaluated)
    assert counts[0] == counts[1] < 600


@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-windowed"])
def test_an_old_build_keeps_its_checkpoints_through_a_title_request(serve, bare, name):
    command = llama_command(name, "-np 1 -c 4096").replace("llama-server", str(OLD))
    swapper, counts = serve({"a": {"cmd": command}}), []
    for server in (swapper, bare(command=command)):
        chat, replies = [system(prose(1, 3000)), user("First.")], []
        for said in (prose(2, 100), prose(3, 100), "Go on."):
            replies.append(server.chat("a", chat))
            server.chat("a", f"Give a title to: {said}")
            is_edit = len(replies) == 2
            chat = [*chat[:-1]] if is_edit else [*chat, assistant(replies[-1].text)]
            chat.append(user(said))
        replies.append(server.chat("a", chat))
        counts.append([(reply.text, reply.evaluated) for reply in replies])
    assert all(ours[0] == its[0] and ours[1] <= its[1] for ours, its in zip(*counts, strict=True))
    assert max(evaluated for _, evaluated in counts[0][1:]) < 200
    swapper.chat("a", "One more title.")
    swapper.unload()  # which empties the RAM cache, so that only a snapshot is left
    assert swapper.chat("a", [*chat, assistant("Retold."), user("And?")]).evaluated < 50


@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-windowed"])
def test_edits_and_new_chats_survive_a_swap(serve, bare, name):
    command = llama_command(name, f"-c 4096 {SEES_MESSAGES}").replace("llama-server", str(NEW))
    swapper, never_swapped = serve({"a": {"cmd": command}, **OTHER}), bare(command=command)
    opening = [system(prose(1, 3500)), user("First.")]
    later = [[*opening, assistant("Yes."), user(prose(seed, 130))] for seed in (2, 3)]
    for chat in (opening, *later, [opening[0], user("Another chat.")]):
        ours, its = swapper.chat("a", chat), never_swapped.chat("a", chat)
        assert (ours.text, ours.evaluated <= its.evaluated + SLACK[name]) == (its.text, True)
        assert chat is opening or ours.evaluated < 200
        swapper.chat("other")


@pytest.mark.parametrize("name", ["tiny-a", "tiny-hybrid", "tiny-windowed"])
def test_a_chat_with_an_image_survives_a_swap(serve, bare, name):
    flags = f"--mmproj {MODELS / 'tiny-mmproj.gguf'} {SEES_MESSAGES}"
    command = llama_command(name, flags).replace("llama-server", str(NEW))
    swapper, never_swapped = serve({"a": {"cmd": command}, **OTHER}), bare(command=command)
    assert swapper.model("a")["snapshots"]["enabled"]

    def shown(shade):
        return [
            system(prose(1, 300)),
            user([image(shade), {"type": "text", "text": prose(2, 600)}]),
        ]

    first = shown(0)
    second = [*first, assistant(never_swapped.chat("a", first).text), user("What colour?")]
    swapper.chat("a", first)
    for chat, most in ((second, 50), ([*second[:-1], user("What size?")], 50), (shown(255), 999)):
        swapper.chat("other")
        ours, its = swapper.chat("a", chat), never_swapped.chat("a", chat)
        assert (ours.text, ours.evaluated <= its.evaluated + SLACK[name]) == (its.text, True)
        assert ours.evaluated < most


def test_idle_windows_leave_an_old_build_room_for_its_checkpoints(serve):
    command = llama_command("tiny-windowed", "-c 4096").replace("llama-server", str(OLD))
    swapper = serve({"a": {"cmd": command}})
    chats = [[system(prose(seed, 700))] for seed in range(3)]
    for turn in range(18):
        chat = chats[turn % len(chats)]
        chat[len(chat) - 2 * (turn // 3 % 2) :] = [
            user(prose(turn, 150))
        ]  # every other round edits
        chat.append(assistant(swapper.chat("a", chat).text))
    assert (swapper.loads(), "refused" in swapper.log) == (1, False)


def test_regenerating_on_a_hybrid(serve):
    # An older bare server aborts when its slot holds exactly the prompt, as after a 1-token reply.
    swapper = serve({"a": llama("tiny-hybrid"), **OTHER})
    replies = [swapper.chat("a", prose(1, 600), max_tokens=1) for _ in range(3)]
    assert swapper.loads() == 1
    swapper.chat("other")
    replies.append(swapper.chat("a", prose(1, 600), max_tokens=1))
    tail = 3 if IS_OLD else 4  # cut back by swapper, or from the server's last checkpoint
    assert [(r.text, r.evaluated) for r in replies[1:]] == [(replies[0].text, tail)] * 3


WITH_PROJECTOR = llama_command("tiny-a", f"--mmproj {MODELS / 'tiny-mmproj.gguf'}")
COMMANDS = {
    "own api key": llama_command("tiny-a", "--api-key inner-key"),
    "own save path": llama_command("tiny-a", "--slot-save-path ."),
    "idle clearing forced": llama_command("tiny-a", "--cache-idle-slots"),
    "behind nice and env": "nice env A=b " + llama_command("tiny-a"),
    "a shell that opts in": f"sh -c '{llama_command('tiny-a', '--slot-save-path ${SLOT_DIR}')}'",
    "no environment, as in a container": "sh -c 'unset LLAMA_ARG_CACHE_IDLE_SLOTS; "
    + llama_command("tiny-a", "--slot-save-path ${SLOT_DIR}'"),
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_commands_that_keep_their_snapshots(serve, bare, command):
    swapper = serve({"a": {"cmd": command}, **OTHER}, key="inner-key")
    assert max(converse(swapper, bare(), seeds=(1, 2))) <= 27
    assert swapper.model("a")["snapshots"] == {"enabled": True, "reason": ""}


WITHOUT = {
    "a shell and an old build": (
        f"sh -c '{llama_command('tiny-a').replace('llama-server', str(OLD))}'",
        '--slot-save-path "${SLOT_DIR}"',
    ),
    "a projector": (WITH_PROJECTOR.replace("llama-server", str(OLD)), "--mmproj"),
    "another folder": (
        f"sh -c '{llama_command('tiny-a', '--slot-save-path .')}' ${{SLOT_DIR}}",
        "not in swapper's folder",
    ),
}


@pytest.mark.parametrize(("command", "why"), WITHOUT.values(), ids=WITHOUT)
def test_commands_without_snapshots_reuse_as_the_bare_server_does(serve, bare, command, why):
    swapper = serve({"a": {"cmd": command}, **OTHER})
    if why == "not in swapper's folder":  # that shows only at its first start
        swapper.chat("a")
        swapper.chat("other")
    assert max(converse(swapper, bare(), seeds=range(6), between=lambda: None)) <= 27
    assert why in swapper.cli("models", "list").stdout


def test_a_wrapper_that_hides_a_change_of_settings_never_restores(serve, bare, tmp_path):
    hidden = tmp_path / "flags"
    hidden.write_text("")
    command = llama_command("tiny-a", "--slot-save-path ${SLOT_DIR} $(cat ../fl*)")
    swapper = serve({"a": {"cmd": f"sh -c '{command}'"}, **OTHER})
    swapper.chat("a", prose(1, 600))
    swapper.chat("other")
    hidden.write_text("--rope-freq-base 50")
    assert swapper.chat("a", prose(1, 600)).reused == 0


def test_a_server_that_goes_to_sleep(serve):
    swapper = serve({"a": llama("tiny-a", "--sleep-idle-seconds 1", openPort=True)})
    answer = swapper.chat("a", prose(1, 600)).text
    props = f"http://127.0.0.1:{swapper.start_port}/props"
    wait_until(lambda: swapper.http.get(props).json()["is_sleeping"])
    reply = swapper.chat("a", prose(1, 600))
    assert (reply.text, reply.evaluated) == (answer, 1)


def test_restores_that_never_help_are_given_up(serve):
    swapper = serve({"a": llama("tiny-a", "--no-cache-prompt"), **OTHER})
    for _ in range(5):
        assert swapper.chat("a", prose(1, 300)).cache == "miss"
        swapper.chat("other")
    assert "never saved this model any work" in swapper.model("a")["snapshots"]["reason"]
