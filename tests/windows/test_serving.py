"""Swaps, restarts and shutdowns on Windows, with the real llama-server.exe."""

from tests.support import console
from tests.support.servers import (
    assistant,
    fake,
    is_running,
    llama,
    streamed_text,
    user,
    wait_until,
)

STORY = "Once upon a time there was a small machine with room for one model. " * 8


def begin(swapper, model):
    """Returns the conversation's second turn."""
    first = swapper.chat(model, STORY)
    return [user(STORY), assistant(first.text), user("Go on.")]


def assert_restored(reply):
    assert reply.cache == "restored"
    assert reply.reused > len(STORY)


def test_a_swap_drains_and_the_cache_is_restored_also_after_a_restart(serve, bare, threads):
    swapper = serve({"a": llama("tiny-a", "-np 2 -c 8192"), "b": llama("tiny-b")})
    turn = begin(swapper, "a")
    (first_server,) = swapper.model_processes()
    with swapper.stream("a", "Count.", max_tokens=1500, ignore_eos=True) as running:
        first_server.suspend()  # so that the reply can't end before the swap is asked for
        other = threads.submit(swapper.chat, "b")
        swapper.wait_for("a", state="draining")
        first_server.resume()
        events = running.rest()
    assert events[-1] == "[DONE]"
    assert events[-2]["timings"]["predicted_n"] == 1500
    assert other.result().text
    assert not is_running(first_server)

    reply = swapper.chat("a", turn)
    assert_restored(reply)
    assert bare("tiny-a").agrees("a", turn, reply.text)

    swapper.restart()
    assert_restored(swapper.chat("a", [*turn, assistant(reply.text), user("And then?")]))


def test_ctrl_c_finishes_the_replies_and_does_not_reach_the_servers(serve, gate):
    swapper = serve(
        {"real": llama(), "held": fake()},
        groups={"both": {"swap": False, "members": ["real", "held"]}},
    )
    turn = begin(swapper, "real")
    with swapper.stream("held", gate=str(gate)) as running:
        children = swapper.descendants()
        console.press_ctrl_c(swapper.process.pid)
        swapper.wait_for_log("Shutting down once replies have finished")
        gate.touch()
        events = running.rest()
    assert events[-1] == "[DONE]" and streamed_text(events)
    assert swapper.wait() == 0
    wait_until(lambda: not any(map(is_running, children)), "the children to end")
    swapper.start()
    assert_restored(swapper.chat("real", turn))


def test_a_second_ctrl_c_cuts_the_replies(serve, gate):
    swapper = serve({"held": fake()})
    with swapper.stream("held", gate=str(gate)):
        console.press_ctrl_c(swapper.process.pid)
        swapper.wait_for_log("Signal again")
        assert swapper.stop() == 0


def test_closing_the_console_cuts_a_long_reply_and_saves(serve, gate):
    swapper = serve(
        {"real": llama(), "held": fake()},
        groups={"both": {"swap": False, "members": ["real", "held"]}},
    )
    turn = begin(swapper, "real")
    with swapper.stream("held", gate=str(gate)):
        console.close(swapper.interpreter().pid)
        assert swapper.wait() == 0
    swapper.start()
    assert_restored(swapper.chat("real", turn))
