"""What counts as one conversation in the list of those that are cached."""

from tests.simulation.stories import model, read, tell


async def listed(home):
    reply = await home.swapper.call("GET", "/api/sessions", key="ann")
    return [(s["id"], s["model"], s["tokens"], s["last_used"]) for s in reply.json()["sessions"]]


def test_a_twin_that_loads_with_a_conversation_does_not_list_it_again(tmp_path):
    async def story(home):
        await home.chat().ask()
        before = await listed(home)
        await home.command("/api/models/unload/a")
        await read(60)
        (twin,) = (found for found in home.status.models if found.id == "twin")
        assert [slot.session for slot in twin.slots] == [before[0][0]]
        assert await listed(home) == before

    tell(tmp_path, story, {"a": model("a"), "twin": model("a", preload="idle")})


def test_chats_that_open_alike_part_and_an_edited_one_stays_whole(tmp_path):
    async def story(home):
        chats = home.chat(), home.chat()
        for chat in chats:
            await chat.ask("Hello")
        for question in ("Plan a trip", "Go on", "And back"):
            for number, chat in enumerate(chats):
                await chat.ask(f"{number}: {question}")
        ids = [found[0] for found in await listed(home)]
        assert len(ids) == 2

        first = chats[0]
        await first.regenerate()
        first.messages[-2]["content"] = "Or stay there"
        await first.regenerate()
        first.messages[-2]["content"] = "A question that its client has rewritten since"
        await first.ask()
        assert [found[0] for found in await listed(home)] == ids[::-1]

    tell(tmp_path, story, {"a": model("a")})
