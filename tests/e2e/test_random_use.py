"""Chats, edits, regenerations, swaps and restarts in a seeded random order, against real servers.

With a reasoning template, the user also stops to read. RANDOM_USE_SEEDS=20 runs more of them.
"""

import itertools
import os
import random
import re
import time

import pytest

from tests.support.builds import IS_OLD
from tests.support.reading import evaluated_ahead
from tests.support.servers import (
    SEES_MESSAGES,
    assistant,
    follows_steps,
    llama,
    llama_command,
    system,
    user,
)
from tests.support.texts import THINKS, prose, tool_loop

SEEDS = range(int(os.environ.get("RANDOM_USE_SEEDS", "1")))
WEIGHTS = {"go on": 8, "edit": 4, "edit earlier": 1, "regenerate": 3, "new chat": 2, "title": 2}
WEIGHTS |= {"swap": 4, "restart": 1}
LENGTH = 30
READING = (0, 0, 0.55, 0.8)  # seconds: none, up to the middle of the work ahead, and beyond its end
ALL_SET_UPS = [
    *itertools.product(
        ["tiny-a", "tiny-hybrid", "tiny-windowed"],
        ["-np 1", ""],
        ["direct", "wrapped"],
        ["hurries", "reads"],
    )
]
# Any two choices meet in one of these.
PAIRS = [
    ("tiny-a", "-np 1", "direct", "reads"),
    ("tiny-a", "", "wrapped", "hurries"),
    ("tiny-hybrid", "-np 1", "wrapped", "hurries"),
    ("tiny-hybrid", "", "direct", "reads"),
    ("tiny-windowed", "-np 1", "direct", "hurries"),
    ("tiny-windowed", "", "wrapped", "reads"),
]


def use(swapper, seed, *, reads, pace=1):
    """Yields each request's messages with its reply."""
    rng, chats = random.Random(seed), []
    systems = [system(prose(number, 700)) for number in range(2)]
    steps = ["new chat", *rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=LENGTH), "restart"]
    for step in [*steps, "edit", "go on"]:
        said = user(prose(rng.random(), rng.randrange(20, 160)))
        if step in ("swap", "restart"):
            swapper.chat("other") if step == "swap" else swapper.restart()
            continue
        if step == "new chat":
            chats.append([rng.choice(systems)])
        chat = [] if step == "title" else chats[-1] if step == "new chat" else rng.choice(chats)
        if step == "regenerate":
            del chat[-1]
        else:
            questions = [at for at, message in enumerate(chat) if message["role"] == "user"]
            dropped = {"edit": questions[-1:], "edit earlier": questions[-2:]}.get(step)
            chat[dropped[0] if dropped else len(chat) :] = [said]
            if reads and step != "title":
                chat += tool_loop(rng.random(), 60)
        reply = swapper.chat("a", chat)
        time.sleep(pace * rng.choice(READING) if reads else 0)  # whatever it meets must be right
        yield list(chat), reply
        chat.append(assistant(reply.text))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "slots", "start", "pace"), ALL_SET_UPS if len(SEEDS) > 1 else PAIRS
)
def test_nothing_is_evaluated_twice(serve, bare, name, slots, start, pace, seed):
    reads = pace == "reads"
    flags = f"-c {4096 * (1 + reads)} {slots} {SEES_MESSAGES} {THINKS * reads}"
    seed = f"{name} {slots} {start} {seed}"
    command = llama_command(name, flags)
    if start == "wrapped":  # an old build can't take its folder from a variable
        command = f"bash -c '{command} {'--slot-save-path ${SLOT_DIR}' * IS_OLD} 2>&1 | tee log'"
    models = {"a": {"cmd": command}, "other": llama("tiny-b")}
    never_swapped, ours, theirs = bare(name, flags), 0, 0
    has_dropped_some = False
    # A restored window goes back only to a checkpoint, and a reasoning template always goes back.
    restores_less = IS_OLD or (reads and name == "tiny-windowed")
    for messages, reply in use(swapper := serve(models), seed, reads=reads):
        assert not re.search("ERROR|WARN", swapper.log)  # a crash would be hidden by the retry
        expected = never_swapped.chat("a", messages, logprobs=True, top_logprobs=4)
        assert follows_steps(reply.text, expected.json["choices"][0]["logprobs"]["content"])
        # So that gains can't hide a loss. After a numerical tie, it has the last reply to redo.
        # A slot keeps 32 checkpoints, and the two servers needn't drop the same ones.
        has_dropped_some |= len(messages) >= 16 * (1 + reads)
        is_as_good = reply.evaluated <= expected.evaluated + 24
        assert restores_less or has_dropped_some or is_as_good, swapper.last_request()
        ours, theirs = ours + reply.evaluated, theirs + expected.evaluated
    if restores_less:
        plain = serve(models, snapshots=not IS_OLD, ahead=False)
        theirs = sum(reply.evaluated for _, reply in use(plain, seed, reads=reads, pace=0))
    assert IS_OLD or bool(evaluated_ahead(swapper)) == reads
    print(f"evaluated {ours} tokens against {theirs}: {ours / theirs:.3f}")
    assert ours <= theirs * (1 if IS_OLD else 1.02)
