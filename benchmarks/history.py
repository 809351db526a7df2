"""A long usage history: how long a question takes, and what streams notice of it."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import quantiles

from benchmarks.contenders import running_swapper
from benchmarks.overhead import PACED, delays_of_streams
from benchmarks.report import Result, Target
from benchmarks.timing import in_turn, sampling, timed
from swapper.service.usage.database import Database, Keeper
from swapper.service.usage.figures import Entry, Figures
from tests.support.servers import Swapper

REQUESTS = 1_000_000
DAY = 86400
QUIET = "with no question"
ASKED = "while it is asked without a pause"


def _entries(numbers: range, now: float) -> Iterator[Entry]:
    """Six keys use eight models at random, evenly over 80 days."""
    chance = random.Random(numbers.start)
    for number in numbers:
        at = now - 80 * DAY * (1 - number / REQUESTS)
        figures = Figures(
            at=at,
            day=time.strftime("%Y-%m-%d", time.localtime(at)),
            model=f"a-model-with-a-name-{chance.randrange(8)}",
            route="/v1/chat/completions",
            status=200,
            error=None,
            has_failed=False,
            cache="slot",
            **{name: chance.randrange(20_000) for name in Figures._fields[8:]},
        )
        key = chance.randrange(6)
        yield Entry(f"{key:032x}", f"key-{key}", figures)


def _fill(swapper: Swapper) -> int:
    """Returns the size of its file."""
    timed(swapper, "a", "Begin the history.", max_tokens=1)
    swapper.stop()
    (path,) = (swapper.folder / "state/swapper/usage").iterdir()
    now = time.time()
    keeper = Keeper(str(swapper.config_path), 0, 90 * DAY)
    for first in range(0, REQUESTS, 100_000):
        Database(path).add(list(_entries(range(first, first + 100_000), now)), {}, keeper, now)
    swapper.start()
    return path.stat().st_size


def _ask(swapper: Swapper, by: str = "key") -> int:
    rows = swapper.http.get(f"/api/usage?since=all&by={by}").json()["rows"]
    counted = sum(row["requests"] for row in rows)
    assert counted > REQUESTS
    return counted


def _worst_delay(swapper: Swapper) -> float:
    delays = asyncio.run(delays_of_streams(swapper, streams=32, tokens=150))
    return quantiles(delays, n=100)[-1] * 1000


def long_history(repeats: int) -> Iterator[Result]:
    seconds = defaultdict(list)
    late = defaultdict(list)
    with running_swapper({"a": {"cmd": PACED}}) as swapper:
        size = _fill(swapper)
        timed(swapper, "a", "Load it.", max_tokens=1)
        for number in range(5 * repeats):
            for by in in_turn(["key", "model", "day"], number):
                began = time.perf_counter()
                _ask(swapper, by)
                seconds[f"by {by}"].append(time.perf_counter() - began)
            late[QUIET].append(_worst_delay(swapper))
            with sampling(lambda: _ask(swapper), 0):
                late[ASKED].append(_worst_delay(swapper))
    title = "A history of a million requests"
    gap = "the gap between tokens"
    yield Result(f"{title}: a question", "s", seconds, [Target(by, None, 1) for by in seconds])
    yield Result(
        f"{title}: 99th percentile of 32 streams' delay",
        "ms",
        {**late, gap: [20]},
        [Target(ASKED, gap, 0.25)],
    )
    yield Result(f"{title}: its file", "MiB", {"swapper": [size / 2**20]})
