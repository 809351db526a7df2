"""A key's concurrency, with models that must be swapped."""

import asyncio

from tests.simulation.stories import model, read, tell

MODELS = {name: model(name) for name in "ab"}
KEYS = [{"key": "ann", "role": "admin", "concurrency": 1}]


def test_a_burst_for_two_models_costs_two_loads(tmp_path):
    async def story(home):
        await asyncio.gather(*(home.chat(name).ask() for name in "ab" * 6))
        assert home.status.totals.loads == 2

    tell(tmp_path, story, MODELS, apiKeys=KEYS)


def test_a_steady_stream_for_one_model_starves_no_other(tmp_path):
    async def story(home):
        stream = [asyncio.create_task(home.chat("a").ask())]
        other = asyncio.create_task(home.chat("b").ask())
        for _ in range(20):
            await read(2)
            stream.append(asyncio.create_task(home.chat("a").ask()))
        assert other.done()
        await asyncio.gather(*stream)

    tell(tmp_path, story, MODELS, apiKeys=KEYS)
