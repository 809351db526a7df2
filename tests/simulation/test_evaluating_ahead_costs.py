"""What evaluating ahead may cost, and who gets none. The real server's tests show the gain."""

import pytest
import yaml

from tests.simulation.in_process import write_config
from tests.simulation.stories import model, read, tell
from tests.support.servers import user

NEW_MESSAGE = len("And then?\n[assistant]~")
PIECE = 1.2  # seconds


def test_the_next_turn_finds_its_history_evaluated_and_no_request_is_counted(tmp_path):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(40)
        assert home.status.totals.requests == 1
        assert (await chat.ask()).evaluated == NEW_MESSAGE
        (evaluated,) = home.done_ahead("evaluated")
        (used,) = home.done_ahead("tokens_used")
        assert used["tokens"] == evaluated["tokens"] > 2000

    tell(tmp_path, story, {"a": model("a")})


@pytest.mark.parametrize("after", [0.51, 3.3, 9.9])
@pytest.mark.parametrize("asks", ["the same chat", "another chat", "another model"])
def test_a_request_waits_for_one_piece_at_most(tmp_path, asks, after):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(after)
        others = {"another chat": home.chat(key="bob"), "another model": home.chat("b")}
        answer = await others.get(asks, chat).ask()
        await read(40)
        return answer

    models = {"a": model("a", slots=2), "b": model("b")}
    with_it = tell(tmp_path / "on", story, models)
    without = tell(tmp_path / "off", story, models, ahead=False)
    assert with_it.waited <= without.waited + PIECE
    if asks == "the same chat":
        assert with_it.evaluated <= without.evaluated - (after - 1) * 90


def test_work_that_was_interrupted_goes_on_where_it_was(tmp_path):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(5)
        await home.chat(key="bob", seed=1).ask()
        await read(40)
        assert (await chat.ask()).evaluated == NEW_MESSAGE
        first, second = (event["tokens"] for event in home.done_ahead("evaluated"))
        assert (first > 300, first + second < 2100) == (True, True)

    tell(tmp_path, story, {"a": model("a", slots=2)})


def test_nothing_is_evaluated_while_another_model_is_at_work(tmp_path):
    async def story(home):
        await home.chat().ask("Look", reads=2000)
        await home.chat("b").ask("x" * 3000)
        assert (home.loaded, home.ahead) == (["a", "b"], [])
        await read(40)
        assert home.done_ahead("evaluated")

    models = {name: model(name, vram={"host": "1MiB"}) for name in "ab"}
    tell(tmp_path, story, models, budget={"host": "1GiB"})


ROOMS = {
    "in RAM": (1, {}, True),
    "in a free slot": (2, {"memory": 0}, True),
    "in a free slot, with no snapshots": (2, False, True),
    "nowhere": (1, {"memory": 0}, False),
}


@pytest.mark.parametrize(("slots", "snapshots", "has_room"), ROOMS.values(), ids=ROOMS)
def test_a_regeneration_and_an_edit_reuse_as_much(tmp_path, slots, snapshots, has_room):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(60)
        regenerated = await chat.regenerate()
        await read(60)
        chat.messages[-2]["content"] += " Or so."
        edited = await chat.regenerate()
        await read(60)
        return regenerated.evaluated, edited.evaluated, (await chat.ask()).evaluated

    models = {"a": model("a", slots)}
    *same, later = tell(tmp_path / "on", story, models, snapshots=snapshots)
    *expected, whole = tell(tmp_path / "off", story, models, snapshots=snapshots, ahead=False)
    assert same == expected
    assert later == (NEW_MESSAGE if has_room else whole)
    assert whole > 2000


@pytest.mark.parametrize("snapshots", [{}, {"memory": 0}, {"memory": "3MiB"}], ids=str)
def test_it_writes_no_more_to_the_disk(tmp_path, snapshots):
    async def story(home):
        chat = home.chat()
        written = []
        for turn in range(4):
            await chat.ask(reads=700)
            await read(45)
            if turn % 2:
                await home.command("/api/models/unload")
                await read(45)
            written.append(home.status.snapshots.bytes_written)
        return written, len(home.done_ahead("evaluated"))

    models = {"a": model("a", slots=2)}
    snapshots |= {"flushAfter": "20s"}
    written, runs = tell(tmp_path / "on", story, models, snapshots=snapshots)
    expected, _ = tell(tmp_path / "off", story, models, snapshots=snapshots, ahead=False)
    assert (written, runs) == (expected, 4)
    assert written[-1] > written[1] > written[0] == 0


def test_a_slot_that_worked_ahead_is_the_first_to_be_given_to_someone_else(tmp_path):
    async def story(home):
        quiet = home.chat(key="bob", seed=1)
        await quiet.ask()
        await home.chat().ask("Look", reads=2000)
        await read(60)
        assert home.done_ahead("evaluated")
        await home.chat(key="bob", seed=2).ask()
        assert (await quiet.ask()).evaluated < 100

    tell(tmp_path, story, {"a": model("a", slots=3)}, snapshots=False)


def test_another_key_gets_nothing_of_it(tmp_path):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(40)
        copy = home.chat(key="bob")
        copy.messages = list(chat.messages)
        assert (await copy.ask()).evaluated > 2300
        assert (await chat.ask()).evaluated == NEW_MESSAGE

    tell(tmp_path, story, {"a": model("a")})


@pytest.mark.parametrize("after", [0.1, 5, 40])
def test_forgetting_ends_it(tmp_path, after):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(after)
        await home.command("/api/sessions", method="DELETE")
        await read(60)
        (process,) = home.machine.processes()
        assert [len(slot.cache.tokens) < 2 for slot in process.server.slots] == [True, True]
        assert home.status.snapshots.memory.count == 0
        assert (await chat.ask()).evaluated > 2300

    tell(tmp_path, story, {"a": model("a", slots=2), "b": model("b")})


def test_only_callers_whose_conversations_come_back_get_any(tmp_path):
    async def story(home):
        for seed in range(5):
            await home.chat(key="bob", seed=seed).ask()
            await read(10)
        slow = home.chat(key="bob", seed=9)
        await slow.ask()
        await read(31 * 60)
        await slow.ask()
        await read(10)
        assert home.ahead == []

        first = home.chat()
        await first.ask()
        await read(10)
        assert (await first.ask()).evaluated > 40 + NEW_MESSAGE
        await read(10)
        assert (await first.ask()).evaluated == NEW_MESSAGE
        second = home.chat(seed=1)
        await second.ask()
        await read(10)
        assert (await second.ask()).evaluated == NEW_MESSAGE

    tell(tmp_path, story, {"a": model("a")})


def test_a_client_that_rewrites_its_history_gets_none_until_it_stops(tmp_path):
    async def story(home):
        chat = home.chat()
        for turn in range(5):
            await chat.ask(reads=300)
            await read(20)
            chat.messages[-2]["content"] = f"The file of turn {turn} has been left out."
        assert len(home.done_ahead("evaluated")) == 1
        for _ in range(3):
            answer = await chat.ask()
            await read(20)
        assert answer.evaluated == NEW_MESSAGE

    tell(tmp_path, story, {"a": model("a")})


def test_callers_that_keep_meeting_a_piece_are_soon_left_alone(tmp_path):
    async def story(home):
        waits = []
        for seed in range(12):
            chat = home.chat(seed=seed)
            waits.append((await chat.ask("Look", reads=500)).waited)
            await read(1.5)
        return waits[-6:]

    assert max(tell(tmp_path, story, {"a": model("a")})) < 0.2


def test_it_restarts_no_ttl(tmp_path):
    async def story(home):
        await home.chat().ask("Look", reads=2000)
        await read(10 + PIECE + 0.5)
        assert (home.loaded, len(home.done_ahead("evaluated"))) == ([], 1)

    tell(tmp_path, story, {"a": model("a", ttl=10)})


def test_a_wait_for_a_piece_says_so(tmp_path):
    async def story(home):
        await home.chat().ask("Look", reads=2000)
        await read(3.3)
        other = home.chat(key="bob")
        other.messages.append(user("Hello"))
        await other.send()
        assert "waiting for a piece of work that was begun ahead" in home.log[-1]

    tell(tmp_path, story, {"a": model("a", slots=2)})


@pytest.mark.parametrize("setting", [False, {"evaluate": False}], ids=str)
def test_it_can_be_turned_off(tmp_path, setting):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(40)
        assert ((await chat.ask()).evaluated > 2000, home.ahead) == (True, [])

    tell(tmp_path, story, {"a": model("a")}, ahead=setting)


def test_a_reload_that_turns_it_off_ends_it_after_one_piece(tmp_path):
    async def story(home):
        await home.chat().ask("Look", reads=2000)
        await read(3)
        config = yaml.safe_load((tmp_path / "swapper.yaml").read_text())
        write_config(tmp_path / "swapper.yaml", config | {"ahead": False})
        await home.swapper.reloader.reload()
        await read(40)
        assert 0 < home.status.totals.tokens_ahead < 500

    tell(tmp_path, story, {"a": model("a")})
