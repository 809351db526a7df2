"""Chats, edits, regenerations, swaps and restarts in a seeded random order, against real servers.

RANDOM_USE_SEEDS=20 runs more of them.
"""

import itertools
import os
import random
import re

import pytest

from tests.support.builds import IS_OLD
from tests.support.servers import (
    SEES_MESSAGES,
    assistant,
    follows_steps,
    llama,
    llama_command,
    system,
    user,
)
from tests.support.texts import prose

SEEDS = range(int(os.environ.get("RANDOM_USE_SEEDS", "1")))
WEIGHTS = {"go on": 8, "edit": 4, "edit earlier": 1, "regenerate": 3, "new chat": 2, "title": 2}
WEIGHTS |= {"swap": 4, "restart": 1}
LENGTH = 30
ALL_SET_UPS = [
    *itertools.product(
        ["tiny-a", "tiny-hybrid", "tiny-windowed"], ["-np 1", ""], ["direct", "wrapped"]
    )
]
# Any two choices meet in one of these.
PAIRS = [
    ("tiny-a", "-np 1", "direct"),
    ("tiny-a", "", "wrapped"),
    ("tiny-hybrid", "-np 1", "wrapped"),
    ("tiny-hybrid", "", "direct"),
    ("tiny-windowed", "-np 1", "direct"),
    ("tiny-windowed", "", "wrapped"),
]


def use(swapper, seed):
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
            dropped = {"edit": 2, "edit earlier": 4}.get(step, 0)
            chat[max(1, len(chat) - dropped) :] = [said]
        reply = swapper.chat("a", chat)
        yield list(chat), reply
        chat.append(assistant(reply.text))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "slots", "start"), ALL_SET_UPS if len(SEEDS) > 1 else PAIRS)
def test_nothing_is_evaluated_twice(serve, bare, name, slots, start, seed):
    flags, seed = f"-c 4096 {slots} {SEES_MESSAGES}", f"{name} {slots} {start} {seed}"
    command = llama_command(name, flags)
    if start == "wrapped":  # an old build can't take its folder from a variable
        command = f"bash -c '{command} {'--slot-save-path ${SLOT_DIR}' * IS_OLD} 2>&1 | tee log'"
    models = {"a": {"cmd": command}, "other": llama("tiny-b")}
    never_swapped, ours, theirs = bare(name, flags), 0, 0
    has_dropped_some = False
    for messages, reply in use(swapper := serve(models), seed):
        assert not re.search("ERROR|WARN", swapper.log)  # a crash would be hidden by the retry
        expected = never_swapped.chat("a", messages, logprobs=True, top_logprobs=4)
        assert follows_steps(reply.text, expected.json["choices"][0]["logprobs"]["content"])
        # So that gains can't hide a loss. After a numerical tie, it has the last reply to redo.
        # A slot keeps 32 checkpoints, and the two servers needn't drop the same ones.
        has_dropped_some |= len(messages) >= 16
        assert IS_OLD or has_dropped_some or reply.evaluated <= expected.evaluated + 24
        ours, theirs = ours + reply.evaluated, theirs + expected.evaluated
    if IS_OLD:
        theirs = sum(reply.evaluated for _, reply in use(serve(models, snapshots=False), seed))
    print(f"evaluated {ours} tokens against {theirs}: {ours / theirs:.3f}")
    assert ours <= theirs * (1 if IS_OLD else 1.02)
