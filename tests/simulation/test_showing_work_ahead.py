"""Work done ahead in the status, the metrics and the timeline's feed, and in misses' reasons."""

import json
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from swapper.cli.status import describe
from tests.simulation.stories import model, read, tell
from tests.support.servers import user

KEYS = [{"key": "boss", "role": "admin"}, {"key": "ann"}, {"key": "bob"}]


async def get(home, path, key="ann"):
    reply = await home.swapper.call("GET", path, key=key)
    assert reply.status == 200, reply.body
    return reply.body.decode()


async def seen_by(home, key, after="[]"):
    return json.loads(await get(home, f"/api/updates?after={quote(after)}", key))


def totals_ahead(update):
    return {name: count for name, count in update["status"]["totals"].items() if "ahead" in name}


async def metrics(home, model):
    families = text_string_to_metric_families(await get(home, "/metrics", "boss"))
    samples = [sample for family in families for sample in family.samples]
    return {sample.name: sample.value for sample in samples if sample.labels == {"model": model}}


async def last_request(home):
    return json.loads(await get(home, "/api/requests"))["requests"][-1]


def test_evaluating_ahead_is_counted_apart_from_requests_and_only_for_its_key(tmp_path):
    async def story(home):
        assert "ahead" not in describe(home.status, "")
        chat = home.chat()
        first = await chat.ask("Look", reads=2000)
        await read(40)
        before = await seen_by(home, "ann")
        (work,) = before["ahead"]
        tokens = work["tokens"]
        assert (work["model"], work["action"], tokens > 2000) == ("a", "evaluated", True)
        assert 20 < work["seconds"] < 25
        assert totals_ahead(before)["tokens_ahead_used"] == 0

        second = await chat.ask()
        after = await seen_by(home, "ann", before["next"])
        assert [(new["action"], new["tokens"]) for new in after["ahead"]] == [
            ("tokens_used", tokens)
        ]
        assert [record["tokens_ahead"] for record in after["requests"]] == [tokens]
        totals = home.status.totals
        assert (totals.requests, totals.tokens_evaluated) == (2, first.evaluated + second.evaluated)
        assert totals_ahead(after) == {
            "tokens_ahead": tokens,
            "tokens_ahead_used": tokens,
            "seconds_ahead": work["seconds"],
            "loads_ahead": 0,
            "loads_ahead_used": 0,
        }
        line = f"Evaluated ahead: {tokens} tokens in 2"
        assert line in describe(home.status, "")
        assert f"of which requests used {tokens}." in describe(home.status, "")
        counted = await metrics(home, "a")
        assert counted["swapper_tokens_ahead_total"] == tokens
        assert counted["swapper_tokens_ahead_used_total"] == tokens
        assert counted["swapper_evaluating_ahead_seconds_total"] == work["seconds"]
        assert counted["swapper_requests_total"] == 2

        by_admin = await seen_by(home, "boss")
        assert (len(by_admin["ahead"]), totals_ahead(by_admin)) == (2, totals_ahead(after))
        by_other = await seen_by(home, "bob")
        assert (by_other["ahead"], any(totals_ahead(by_other).values())) == ([], False)

    tell(tmp_path, story, {"a": model("a")}, apiKeys=KEYS)


def test_a_load_ahead_counts_for_the_key_whose_habit_it_was(tmp_path):
    async def story(home):
        architect = home.chat("architect")
        editor = home.chat("editor", seed=1)
        for _ in range(5):
            await architect.ask()
            await editor.ask()
            await read(15)
        assert "Loads ahead: 2, of which requests used 1." in describe(home.status, "")
        await home.chat("architect", key="bob").ask()

        by_owner = await seen_by(home, "ann")
        loads = [work["action"] for work in by_owner["ahead"] if "load" in work["action"]]
        assert loads == ["load", "load_used"] * 2
        first, *later = by_owner["requests"]
        spared = [record["seconds_loaded_ahead"] for record in later]
        assert list(filter(None, spared)) == [pytest.approx(first["seconds"]["load"], abs=0.5)]
        totals = totals_ahead(by_owner)
        assert (totals["loads_ahead"], totals["loads_ahead_used"]) == (2, 2)
        by_other = await seen_by(home, "bob")
        assert (by_other["ahead"], any(totals_ahead(by_other).values())) == ([], False)
        counted = await metrics(home, "architect")
        assert counted["swapper_loads_ahead_total"] == 2
        assert counted["swapper_loads_ahead_used_total"] == 2

    tell(tmp_path, story, {name: model(name) for name in ("architect", "editor")}, apiKeys=KEYS)


async def next_turn(chat):
    await chat.ask()


async def regeneration(chat):
    await chat.regenerate()


async def edit(chat):
    chat.messages[1:] = [user("Look around the whole of this folder")]
    await chat.send()


async def new_day(chat):
    chat.messages[0]["content"] += " It is Friday."
    await chat.ask()


REASONS = {
    next_turn: "",
    regeneration: "",
    edit: "prompt changed in message 2, which was edited",
    new_day: "the system prompt changed",
}


@pytest.mark.parametrize("place", ["in its slot", "after a swap", "beside its slot"])
@pytest.mark.parametrize("follow", REASONS)
def test_what_follows_work_ahead_has_its_true_reason(tmp_path, follow, place):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look around the whole of this project", reads=2000)
        await read(40)
        assert home.status.totals.tokens_ahead > 2000
        if place == "after a swap":
            await home.chat("b").ask()
        await follow(chat)
        record = await last_request(home)
        assert record["reason"] == REASONS[follow]
        assert bool(record["difference"]) == bool(record["reason"])

    is_beside = place == "beside its slot"
    models = {"a": model("a", slots=1 + is_beside), "b": model("b")}
    tell(tmp_path, story, models, snapshots={"memory": 0} if is_beside else None)


def test_a_turn_that_comes_before_the_work_is_done_is_told_so(tmp_path):
    async def story(home):
        chat = home.chat()
        await chat.ask("Look", reads=2000)
        await read(5)
        assert 1000 < (await chat.ask()).evaluated < 1800
        assert (await last_request(home))["reason"] == (
            "the last turn is laid out differently now, from message 3 on, "
            "and only a part had been evaluated ahead"
        )

    tell(tmp_path, story, {"a": model("a")})
