"""Two agents in tool loops, each on a model of its own, where only one model fits."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import httpx

from benchmarks import contenders
from benchmarks.report import Result, Target
from benchmarks.timing import Timed, Unfinished, in_turn, model_pids, timed
from tests.support.servers import Server, llama_command
from tests.support.texts import prose

CALLS = 20
TOOL_SECONDS = 0.05
LOAD_SECONDS = 1.5
TINY_LOAD_SECONDS = 0.06


@dataclass(frozen=True)
class Run:
    replies: list[Timed]  # the whole ones
    loads: int
    seconds: float


def run_agents(server: Server, models: Iterable[str]) -> Run:
    replies, pids = [], set()

    def agent(model: str) -> None:
        for number in range(CALLS):
            with contextlib.suppress(httpx.HTTPError, Unfinished):
                replies.append(timed(server, model, prose(number, 40), max_tokens=4))
            time.sleep(TOOL_SECONDS)

    began = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        agents = [pool.submit(agent, model) for model in models]
        while wait(agents, timeout=0.2).not_done:
            pids |= model_pids(server)
    seconds = time.perf_counter() - began
    for finished in agents:
        finished.result()
    return Run(replies, len(pids | model_pids(server)), seconds)


def two_agents(repeats: int) -> Iterator[Result]:
    delay = LOAD_SECONDS - TINY_LOAD_SECONDS
    slow = {"cmd": f'sh -c "sleep {delay:g}; exec {llama_command("tiny-a")}"'}
    loads, waits = [], defaultdict(list)
    for _ in range(repeats):
        with contenders.running_swapper({"a": slow, "b": slow}) as swapper:
            replies = run_agents(swapper, "ab").replies
            assert len(replies) == 2 * CALLS, swapper.log
            loads.append(swapper.loads())
        waits["swapper"].append(max(reply.first_token for reply in replies))
        waits["swap cost"].append(max(reply.server_timing["load"] for reply in replies))
    title = "Two agents with 1.5 s loads"
    yield Result(f"{title}: loads", "", {"swapper": loads}, [Target("swapper", None, 8)])
    yield Result(f"{title}: longest wait", "s", waits, [Target("swapper", "swap cost", 5)])


def two_agents_compared(repeats: int) -> Iterator[Result]:
    files, strict = contenders.twins(), partial(contenders.swapper, holdTurns=False)
    starts = {
        "swapper": contenders.swapper,
        "swapper, strict order": strict,
    } | contenders.swappers()
    loads, failed, seconds = (defaultdict(list) for _ in range(3))
    for number in range(repeats):
        for name in in_turn(list(starts), number):
            with starts[name](files) as server:
                run = run_agents(server, files)
            failed[name].append(len(files) * CALLS - len(run.replies))
            if not failed[name][-1]:  # failing is quick, and needs few loads
                loads[name].append(run.loads)
                seconds[name].append(run.seconds)
    title = "Two agents on SmolLM2"
    yield Result(f"{title}: calls that failed, of 40", "", failed, headline=True)
    yield Result(f"{title}: loads", "", loads, headline=True)
    yield Result(f"{title}: time to finish", "s", seconds)
