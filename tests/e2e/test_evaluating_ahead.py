"""What evaluating ahead gains on the real server. tests/simulation has what it may cost."""

import re

import pytest

from tests.support import scripted
from tests.support.agents import DIALECTS, TOOL, Agent
from tests.support.builds import IS_OLD
from tests.support.reading import Reader
from tests.support.servers import SEES_MESSAGES, assistant, llama, system, user
from tests.support.texts import THINKS, prose, tool_loop

QUESTION = "And then??"
MOST = len(QUESTION) + 30  # a character is a token
ANSWER = prose("answer", 120).strip()
FILE = 600


def coder(tmp_path, write=scripted.qwen_3_5, flags="-np 1 -c 8192", **model):
    write(tmp_path / "coder.gguf", *TOOL, answer=ANSWER, **model)
    return {"a": llama(tmp_path / "coder.gguf", flags), "other": llama("tiny-b")}


def needs_an_empty_slot(layers):
    """Build 9222 can't save checkpoints, so the answered turn must stay where it is."""
    return IS_OLD and layers not in ("dense", "tiny-a")


@pytest.mark.parametrize(
    ("write", "layers", "sends_reasoning"),
    [
        (scripted.qwen_3, "dense", False),
        (scripted.qwen_3, "hybrid", True),
        (scripted.qwen_3, "windowed", True),
        (scripted.qwen_3_5, "dense", True),
        (scripted.qwen_3_5, "hybrid", False),
        (scripted.qwen_3_5, "windowed", False),
    ],
)
def test_the_turn_after_a_tool_loop_starts_at_once(serve, tmp_path, write, layers, sends_reasoning):
    swapper = serve(coder(tmp_path, write, "-np 8 -c 65536", layers=layers))
    reader = Reader(swapper)
    agents = [
        dialect(swapper, seed=seed, file=FILE, sends_reasoning=sends_reasoning)
        for seed, dialect in enumerate(DIALECTS)
    ]
    for agent in agents:
        agent.ask("Look")
    reader.wait(len(agents))
    evaluated = {agent.path: agent.ask(QUESTION) for agent in agents}
    assert max(evaluated.values()) <= MOST, evaluated
    assert swapper.status()["totals"]["requests"] == 3 * len(agents)
    if needs_an_empty_slot(layers):
        return

    reader.wait(len(agents))
    swapper.chat("other")
    evaluated = {agent.path: agent.ask(QUESTION) for agent in agents}
    assert max(evaluated.values()) <= MOST, evaluated


def test_without_it_the_whole_loop_is_evaluated_again(serve, tmp_path):
    agent = Agent(serve(coder(tmp_path), ahead=False), file=FILE)
    agent.ask("Look")
    assert agent.ask(QUESTION) > FILE


@pytest.mark.skipif(IS_OLD, reason="its snapshots hold no checkpoints")
@pytest.mark.parametrize("question", [2, 3])
def test_an_edited_question_keeps_the_turns_before_it(serve, tmp_path, question):
    swapper = serve(coder(tmp_path))
    agent = Agent(swapper, file=FILE)
    reader = Reader(swapper)
    for number in range(3):
        agent.ask(f"Look {number}")
        reader.wait()
    del agent.history[4 * (question - 1) :]
    assert agent.ask(QUESTION) <= MOST


def keeps_reasoning():
    drops = "{%- if loop.index0 > ns.last_query_index %}"
    template = scripted.QWEN_3_5.read_text()
    assert drops in template
    return template.replace(drops, "{%- if true %}")


@pytest.mark.parametrize("sends_reasoning", [False, "in the loop"])
def test_a_client_may_drop_reasoning_that_the_template_would_keep(serve, tmp_path, sends_reasoning):
    swapper = serve(coder(tmp_path, layers="dense", template=keeps_reasoning()))
    agent = Agent(swapper, file=FILE, sends_reasoning=sends_reasoning)
    agent.ask("Look")
    agent.begin("Look again")
    agent.step()  # it has now shown what it sends back
    reader = Reader(swapper)
    agent.step()
    reader.wait()
    assert agent.ask(QUESTION) <= MOST


@pytest.mark.parametrize("name", ["tiny-a", "tiny-hybrid", "tiny-windowed"])
def test_answers_regenerations_and_edits_are_a_bare_servers(serve, bare, name):
    flags = f"-np {1 + needs_an_empty_slot(name)} -c 8192 {THINKS} {SEES_MESSAGES}"
    models = {"a": llama(name, flags)}
    # On build 9222 a save cuts such a cache back, with or without the work ahead.
    reference = serve(models, ahead=False) if needs_an_empty_slot(name) else bare(name, flags)
    swapper = serve(models)
    chat = [system(prose("rules", 300))]
    is_windowed = name == "tiny-windowed"  # its saved copy can go back only to a checkpoint
    # Build 9222 itself may answer differently once it has gone back within a window's checkpoint.
    afresh = bare(name, flags) if IS_OLD and is_windowed else None

    def send():
        """The tokens that swapper has evaluated, and those of the reference."""
        reader = Reader(swapper)
        expected = reference.chat("a", chat)
        reply = swapper.chat("a", chat)
        right = afresh.chat("a", chat, cache_prompt=False) if afresh else expected
        assert reply.text == right.text
        chat.append(assistant(reply.text))
        reader.wait()
        return reply.evaluated, expected.evaluated

    chat += [user("Look"), *tool_loop(1, FILE)]
    send()
    del chat[-1]
    ours, theirs = send()
    assert IS_OLD or theirs < 10
    assert ours <= theirs + 4 * is_windowed

    chat[-2:] = [chat[-2] | {"content": chat[-2]["content"] + " Or so."}]
    ours, theirs = send()
    assert ours <= theirs + 512 * is_windowed

    chat += [user(QUESTION), *tool_loop(2, FILE)]
    ours, theirs = send()
    assert ours < theirs - FILE

    chat[-4:] = [user("No, this."), *tool_loop(3, FILE)]
    ours, theirs = send()
    assert ours <= theirs + 8 * is_windowed


def test_a_template_that_keeps_its_layout_gets_none(serve, tmp_path):
    """Models are taken up in the order of their loads, so the last one's work ends the wait."""
    models = coder(tmp_path, layers="dense", template=keeps_reasoning())
    swapper = serve(models | {"thinks": llama(flags=THINKS)}, budget="1GiB")
    chat = [user("Look"), *tool_loop(1, FILE)]
    Agent(swapper, file=FILE).ask("Look")
    swapper.chat("other", chat)
    swapper.chat("thinks", chat)
    swapper.wait_for_log("thinks: evaluated")
    assert re.findall(r"(\w+): evaluated \d+ tokens", swapper.log) == ["thinks"]


@pytest.mark.skipif(IS_OLD, reason="its snapshots hold no checkpoints to choose by")
def test_a_live_slot_beats_a_snapshot_with_more_text_and_no_checkpoint_there(serve, bare, tmp_path):
    models = coder(tmp_path, flags="-np 1 -c 16384")
    chat = [system(prose("rules", 200))]
    for turn in range(8):
        chat += [user(prose(turn, 700) + "??"), assistant(ANSWER)]
    half = chat[:8]
    edited = [*half[:-1], user(half[-1]["content"][:-12] + "or not??")]

    def evaluated(server, between):
        server.chat("a", chat[:-1])
        between()
        server.chat("a", edited)
        return server.chat("a", half).evaluated

    swapper = serve(models, ahead=False)
    theirs = evaluated(bare(command=models["a"]["cmd"]), lambda: None)
    assert evaluated(swapper, swapper.unload) <= theirs < 800
