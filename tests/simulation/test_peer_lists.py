"""When a peer is asked for its models, on the simulated clock."""

import asyncio

import httpx

from tests.simulation.llama import Speeds
from tests.simulation.machine import FakeMachine
from tests.simulation.test_long_waits import HOUR, lasting

PEERS = {"far": {"proxy": "http://127.0.0.1:1"}}


async def models_of_peers(swapper):
    rows = (await swapper.call("GET", "/v1/models")).json()["data"]
    return [row["id"] for row in rows if row["id"] != "a"]


def test_it_is_asked_every_two_minutes_and_on_demand_every_five_seconds(simulated, monkeypatch):
    fetches = []

    async def send(_machine, request):
        fetches.append(request)
        await asyncio.sleep(0.5)
        return httpx.Response(
            200, stream=httpx.ByteStream(b'{"data":[{"id":"%d"}]}' % len(fetches))
        )

    async def story(swapper, _machine):
        assert await models_of_peers(swapper) == ["far/1"]
        await asyncio.sleep(119)
        assert await models_of_peers(swapper) == ["far/1"]
        await asyncio.sleep(3)
        await swapper.call("POST", "/api/peers/far/refresh")
        assert await models_of_peers(swapper) == ["far/2"]
        await asyncio.sleep(5)
        await asyncio.gather(*(swapper.call("POST", "/api/peers/far/refresh") for _ in range(3)))
        assert await models_of_peers(swapper) == ["far/3"]

    monkeypatch.setattr(FakeMachine, "send", send)
    simulated(story, Speeds(), peers=PEERS)


def test_one_that_hangs_holds_up_only_the_first_two_seconds(simulated, monkeypatch):
    async def story(swapper, machine):
        with lasting(machine, 1.9, 2.1):
            assert await models_of_peers(swapper) == []
            assert await models_of_peers(swapper) == []
        await asyncio.sleep(60)
        (row,) = (await swapper.call("GET", "/api/peers")).json()
        assert row["catalog"]["lastError"] == "it did not answer within 60 s"

    monkeypatch.setattr(FakeMachine, "send", lambda *_: asyncio.sleep(HOUR))
    simulated(story, Speeds(), peers=PEERS)
