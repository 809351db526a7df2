"""An architect and an editor take turns, and their user reads."""

import pytest

from tests.simulation.stories import SPEEDS, model, read, tell

MODELS = {name: model(name) for name in ("architect", "editor", "third")}
NEW_MESSAGE = len("And then?\n[assistant]~")


class Aider:
    def __init__(self, home):
        self.architect = home.chat("architect")
        self.editor = home.chat("editor", seed=1)

    async def turn(self, reading=15):
        """Returns the architect's answer."""
        answer = await self.architect.ask()
        await self.editor.ask()
        await read(reading)
        return answer

    async def form_habit(self):
        """Up to the end of the editor's reply, after which the architect would come back."""
        for _ in range(3):
            await self.turn()
        await self.turn(reading=0)


def test_from_the_fifth_turn_on_the_architect_is_there_with_its_conversation(tmp_path):
    async def story(home):
        aider = Aider(home)
        answers = [await aider.turn() for _ in range(7)]
        assert [answer.waited > SPEEDS.load for answer in answers] == [True] * 4 + [False] * 3
        assert {(a.evaluated, a.waited < 0.01) for a in answers[4:]} == {(NEW_MESSAGE, True)}
        totals = home.status.totals
        assert (totals.requests, totals.loads) == (14, 15)
        assert (len(home.done_ahead("load")), len(home.done_ahead("load_used"))) == (4, 3)

    tell(tmp_path, story, MODELS)


def test_it_waits_for_two_seconds_and_for_clearly_longer_than_a_follow_up_takes(tmp_path):
    async def story(home):
        aider = Aider(home)
        await aider.form_habit()
        await read(1.9)
        assert home.loaded == ["editor"]
        assert (await aider.editor.ask()).waited < 1
        await read(3.7)
        assert home.loaded == ["editor"]
        await read(2)
        assert home.loaded == ["architect"]

    tell(tmp_path, story, MODELS)


@pytest.mark.parametrize("after", [2.05, 4, 60])
def test_a_wrong_guess_costs_one_load_and_ends_a_new_habit(tmp_path, after):
    async def story(home):
        aider = Aider(home)
        await aider.form_habit()
        await read(after)
        answer = await aider.editor.ask()
        assert SPEEDS.load < answer.waited < SPEEDS.load + 0.5
        assert answer.evaluated < 100
        await read(60)
        assert home.loaded == ["editor"]

    tell(tmp_path, story, MODELS)


def test_an_old_habit_ends_after_two_wrong_guesses(tmp_path):
    async def story(home):
        aider = Aider(home)
        for _ in range(8):
            await aider.turn()
        seen = []
        for _ in range(2):
            await home.chat("third").ask()
            await aider.editor.ask()
            await read(60)
            seen += home.loaded
        assert seen == ["architect", "editor"]

    tell(tmp_path, story, MODELS)


def test_callers_with_no_habit_or_no_pause_cause_no_load(tmp_path):
    async def story(home):
        aider = Aider(home)
        for _ in range(8):
            await aider.turn(reading=0.5)
        for name in ["architect", "editor", "third", "editor", "architect", "third"] * 3:
            await home.chat(name).ask()
            await read(15)
        assert home.done_ahead("load") == []

    tell(tmp_path, story, MODELS)


async def another_key(home, aider):
    await home.chat("editor", key="bob").ask()
    await aider.editor.ask()


async def a_load(home, aider):
    await home.command("/api/models/load/editor")
    await aider.editor.ask()


async def a_keep_alive(home, aider):
    body = {"model": "editor", "messages": aider.editor.messages[:2], "stream": False}
    await home.command(
        "/ollama/api/chat", body | {"keep_alive": "1h", "options": {"num_predict": 3}}
    )


async def an_unload_of_the_next(home, aider):
    await home.command("/api/models/unload/architect")


@pytest.mark.parametrize("event", [another_key, a_load, a_keep_alive, an_unload_of_the_next])
def test_the_editor_stays_after(tmp_path, event):
    async def story(home):
        aider = Aider(home)
        await aider.form_habit()
        await event(home, aider)
        await read(60)
        assert (home.loaded, home.done_ahead("load")) == (["editor"], [])

    tell(tmp_path, story, MODELS)


@pytest.mark.parametrize("after", [0, 2.05, 4])
@pytest.mark.parametrize("paths", [["models/unload"], ["pause"], ["pause", "resume"]], ids=str)
def test_nothing_comes_back_after_an_unload_or_a_pause(tmp_path, paths, after):
    async def story(home):
        await Aider(home).form_habit()
        await read(after)
        for path in paths:
            await home.command(f"/api/{path}")
        for _ in range(20):
            assert home.loaded == []
            await read(1)

    tell(tmp_path, story, MODELS)


@pytest.mark.parametrize(
    "config", [{"snapshots": False}, {"ahead": False}, {"ahead": {"swap": False}}], ids=str
)
def test_nothing_is_swapped_with(tmp_path, config):
    async def story(home):
        await Aider(home).form_habit()
        await read(60)
        assert home.loaded == ["editor"]

    tell(tmp_path, story, MODELS, **config)


@pytest.mark.parametrize("name", ["architect", "editor"])
def test_no_memory_is_held_beyond_a_ttl(tmp_path, name):
    async def story(home):
        await Aider(home).form_habit()
        await read(70)
        assert home.loaded == ["architect"]
        await read(100 - 70 + 0.5)
        assert home.loaded == []

    tell(tmp_path, story, MODELS | {name: model(name, ttl=100)})


def test_a_model_that_left_for_its_ttl_stays_away(tmp_path):
    async def story(home):
        await Aider(home).form_habit()
        await read(50)
        assert (home.loaded, home.done_ahead("load")) == (["editor"], [])

    models = {
        "architect": model("architect", ttl=5, vram={"host": "1MiB"}),
        "editor": model("editor", vram={"host": "1MiB"}),
    }
    tell(tmp_path, story, models, budget={"host": "1GiB"})


def test_each_key_gets_its_own_conversation_back(tmp_path):
    async def story(home):
        aider = Aider(home)
        for _ in range(3):
            await aider.turn()
        await aider.architect.ask()
        await home.chat("architect", key="bob", seed=5).ask()
        await aider.editor.ask()
        await read(60)
        answer = await aider.architect.ask()
        assert (answer.evaluated, answer.waited < 0.01) == (NEW_MESSAGE, True)

    tell(tmp_path, story, MODELS | {"architect": model("architect", slots=2)})


@pytest.mark.parametrize("event", ["a load", "a wrong guess"])
def test_an_old_habit_is_followed_again_after(tmp_path, event):
    async def story(home):
        aider = Aider(home)
        for _ in range(6):
            await aider.turn()
        if event == "a load":
            await home.command("/api/models/load/editor")
        else:
            await aider.editor.ask()
        await aider.turn()
        assert home.loaded == ["architect"]

    tell(tmp_path, story, MODELS)
