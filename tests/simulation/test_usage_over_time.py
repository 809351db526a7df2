"""The usage history over hours, and on a full disk."""

import asyncio

from swapper.service.usage import tables
from tests.simulation.llama import Speeds
from tests.support.servers import user


async def chat(swapper):
    body = {"model": "a", "messages": [user("Hello")], "max_tokens": 5}
    return await swapper.call("POST", "/v1/chat/completions", body)


async def report(swapper, since="all"):
    return (await swapper.call("GET", f"/api/usage?since={since}")).json()


async def count(swapper, since="all"):
    return sum(row["requests"] for row in (await report(swapper, since))["rows"])


def test_old_requests_leave_the_file_though_nobody_asks(simulated, tmp_path):
    async def story(swapper, machine):
        for _ in range(2):
            await chat(swapper)
            await asyncio.sleep(600)
        assert [await count(swapper, since) for since in ("5m", "15m", "7d")] == [0, 1, 2]
        await asyncio.sleep(3600)
        (file,) = tmp_path.glob("state/swapper/usage/*")
        assert b"/v1/chat" not in file.read_bytes()

    simulated(story, Speeds(), model={"ttl": 1}, history={"keep": "30m"})


def test_with_no_history_nothing_is_written_and_the_report_says_why(simulated, tmp_path):
    async def story(swapper, machine):
        await chat(swapper)
        assert "history: false" in (await report(swapper))["problem"]

    simulated(story, Speeds(), history=False)
    assert not (tmp_path / "state/swapper/usage").exists()


def test_requests_wait_in_memory_while_the_disk_is_full(simulated, monkeypatch):
    def add_to_full_disk(connection, requests):
        connection.execute("PRAGMA max_page_count = 1")
        connection.execute("CREATE TABLE more (row)")

    async def story(swapper, machine):
        with monkeypatch.context() as patch:
            patch.setattr(tables, "add_requests", add_to_full_disk)
            for _ in range(3):
                assert (await chat(swapper)).status == 200
                await asyncio.sleep(2)
            assert "disk is full" in (await report(swapper))["problem"]
        assert (await count(swapper), (await report(swapper))["problem"]) == (3, "")

    simulated(story, Speeds())
