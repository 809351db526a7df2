"""Default deadlines that are too long to wait for on a real clock."""

import asyncio
import contextlib

import pytest

from tests.simulation.llama import Speeds
from tests.support.servers import assistant, user

HOUR = 3600


async def chat(swapper, messages, **fields):
    body = {"model": "a", "messages": messages, "max_tokens": 5, **fields}
    return await swapper.call("POST", "/v1/chat/completions", body)


@contextlib.contextmanager
def lasting(machine, least, most):
    began = machine.clock.now()
    yield
    assert least <= machine.clock.now() - began <= most


def test_a_load_that_never_ends_is_given_up_after_two_minutes(simulated):
    async def story(swapper, machine):
        with lasting(machine, 120, 122):
            reply = await chat(swapper, [user("Hello")])
        assert "still not ready after 120 s" in reply.json()["error"]["message"]
        assert machine.processes() == []

    simulated(story, Speeds(load=HOUR))


@pytest.mark.parametrize(("progress", "status", "seconds"), [(HOUR, 200, 500), (200, 502, 320)])
def test_a_load_goes_on_while_its_health_check_reports_progress(
    simulated, progress, status, seconds
):
    async def story(swapper, machine):
        with lasting(machine, seconds - 1, seconds + 2):
            reply = await chat(swapper, [user("Hello")])
        assert reply.status == status

    simulated(story, Speeds(load=500, progress=progress))


def test_a_ttl_counts_from_the_end_of_a_slow_preload(simulated):
    async def story(swapper, machine):
        with lasting(machine, 160, 163):
            await swapper.reloader.preload()
            await machine.processes()[0].wait()

    simulated(story, Speeds(load=100), model={"ttl": 60}, hooks={"on_startup": {"preload": ["a"]}})


def test_no_ttl_cuts_a_reply_that_takes_most_of_an_hour(simulated):
    async def story(swapper, machine):
        with lasting(machine, 2500, 2510):
            reply = await chat(swapper, [user("Hello")], max_tokens=50)
        assert len(reply.text()) == 50
        with lasting(machine, 60, 62):
            await machine.processes()[0].wait()

    simulated(story, Speeds(reply_token=50), model={"ttl": 60})


def test_a_frozen_server_is_replaced_and_its_request_is_tried_again(simulated):
    async def story(swapper, machine):
        first = await chat(swapper, [user("Hello")])
        (frozen,) = machine.processes()
        frozen.server.is_frozen = True
        with lasting(machine, 30, 60):
            again = await chat(swapper, [user("Hello")])
        assert again.text() == first.text()
        assert frozen not in machine.processes()

    simulated(story, Speeds(load=1))


def test_a_conversation_goes_on_from_its_cache_an_hour_after_its_model_has_left(simulated):
    async def story(swapper, machine):
        messages = [user("Hello " * 50)]
        first = await chat(swapper, messages)
        await asyncio.sleep(HOUR)
        assert machine.processes() == []
        assert swapper.runtime.status().snapshots.memory.count == 0
        second = await chat(swapper, [*messages, assistant(first.text()), user("And?")])
        assert second.timings()["cache_n"] == first.timings()["prompt_n"] + 4

    simulated(story, Speeds(load=1, prompt_token=0.01), model={"ttl": 300})


def test_a_server_that_freezes_before_it_has_saved_holds_nobody_up_for_long(simulated):
    async def story(swapper, machine):
        await chat(swapper, [user("Hello " * 50)])
        machine.processes()[0].server.is_frozen = True
        with lasting(machine, 30, 60):
            await swapper.call("POST", "/api/models/unload", {})
        assert machine.processes() == []

    simulated(story, Speeds(load=1, prompt_token=0.01))
