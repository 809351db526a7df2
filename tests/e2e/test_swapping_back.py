"""Swapping back ahead with real servers. tests/simulation has the rules for when it may."""

import time

from swapper.scheduling.habits import SHORTEST_PAUSE, SHOWN_ENOUGH
from tests.support.reading import Reader
from tests.support.servers import assistant, llama, system, user
from tests.support.texts import THINKS, prose, tool_loop


def test_the_fifth_turn_finds_the_architect_loaded_and_its_history_evaluated(serve, bare):
    flags = f"-c 4096 {THINKS}"
    swapper = serve({"architect": llama(flags=flags), "editor": llama("tiny-b")})
    chat = [system(prose("rules", 300))]
    for turn in range(SHOWN_ENOUGH + 1):
        time.sleep(SHORTEST_PAUSE if turn else 0)  # the user reads
        chat += [user(f"Step {turn}"), *tool_loop(turn, 200)]
        chat.append(assistant(swapper.chat("architect", chat).text))
        reader = Reader(swapper)
        swapper.chat("editor")
    reader.wait()
    assert swapper.states() == {"architect": "ready", "editor": "stopped"}

    loads = swapper.loads()
    chat.append(user("Next"))
    reply = swapper.chat("architect", chat)
    assert (swapper.loads(), reply.cache) == (loads, "slot")
    assert reply.evaluated <= len("Next\n[assistant]~")
    assert bare(flags=flags).agrees("architect", chat, reply.text)
    swapper.wait_for_log("architect: a request found it loaded ahead")
