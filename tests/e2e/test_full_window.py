"""--swa-full. Newer builds save only the last window, and then go back into what is missing."""

import random

import pytest

from tests.support.builds import IS_OLD, OLD, script
from tests.support.servers import MODELS, assistant, llama, llama_command, system, user
from tests.support.texts import prose

NAME, FLAGS, LENGTH = "tiny-windowed", "--swa-full -np 1", 40


def is_exact(reference, chat, reply):
    return reference.agrees("a", chat, reply.text, cache_prompt=False)


@pytest.fixture(params=["directly", "with a draft model", "in a script"])
def model(request, tmp_path):
    if request.param == "in a script":
        command = llama_command(NAME, f"{FLAGS} --slot-save-path $2").replace("${PORT}", "$1")
        return {"cmd": f"{script(tmp_path / 'run', f'exec {command}')} ${{PORT}} ${{SLOT_DIR}}"}
    draft = f"-md {MODELS / 'tiny-a.gguf'} --spec-type draft-simple"
    return llama(NAME, FLAGS if request.param == "directly" else f"{FLAGS} {draft}")


def test_regenerating_and_continuing_after_a_swap(serve, bare, model):
    swapper, reference = serve({"a": model}), bare(NAME, FLAGS)
    chat = [system(prose(1, 400))]
    for turn in range(3):
        chat.append(user(f"Turn {turn}."))
        for attempt in range(2):
            reply = swapper.chat("a", chat, max_tokens=LENGTH)
            assert is_exact(reference, chat, reply)
            assert reply.evaluated <= (3 if attempt else LENGTH + 30 if turn else 500)
            swapper.unload()
        chat.append(assistant(reply.text))


@pytest.mark.parametrize("where", ["in its snapshot", "in the slot that it was restored to"])
def test_an_edit_within_the_last_window(serve, bare, model, where):
    swapper, reference = serve({"a": model}), bare(NAME, FLAGS)
    opening = prose(1, 400)
    swapper.chat("a", opening, max_tokens=1)
    swapper.unload()
    if where != "in its snapshot":
        swapper.chat("a", [user(opening), assistant("Yes."), user("On.")])
    reply = swapper.chat("a", edited := [user(opening[:-30] + "?")], max_tokens=LENGTH)
    assert is_exact(reference, edited, reply)
    assert reply.reused == 0 or IS_OLD


def test_whole_files_serve_any_edit(serve):
    swapper = serve({"a": {"cmd": llama_command(NAME, FLAGS).replace("llama-server", str(OLD))}})
    swapper.chat("a", prose(1, 400))
    swapper.unload()
    assert swapper.chat("a", prose(1, 400)[:200]).reused > 200


@pytest.mark.parametrize("snapshots", [True, False])
def test_random_edits_near_the_end_never_change_an_answer(serve, bare, snapshots):
    swapper, reference = serve({"a": llama(NAME, FLAGS)}, snapshots=snapshots), bare(NAME, FLAGS)
    rng, texts = random.Random(1), [prose(number, 300) for number in range(2)]
    for step in range(30):
        which = rng.randrange(2)
        cut = len(texts[which]) - rng.choice([0, 0, 1, 20, 50])
        texts[which] = texts[which][:cut] + prose(step, rng.choice([10, 40]))
        reply = swapper.chat("a", texts[which], max_tokens=12)
        assert is_exact(reference, texts[which], reply), step
        if rng.random() < 0.2:
            swapper.unload()
