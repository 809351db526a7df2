"""What a swap costs, with real llama-servers."""

import contextlib
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.contenders import ByHand, Files, Timed, entry, running_swapper, swappers, timed
from benchmarks.report import Result, Target
from tests.support.servers import (
    Bare,
    Server,
    Swapper,
    assistant,
    llama_command,
    model_file,
    system,
    user,
)
from tests.support.texts import prose

NEVER = "never swapped"
FLOOR = "bare load + never swapped"
PREFIX_CHARACTERS = 13_800  # about 2,000 tokens
LOAD_SECONDS = 1.5


def twins() -> Files:
    """Two files of SmolLM2-135M. The second differs in a byte, or Ollama would load them as one."""
    first = model_file("smollm2-135m")
    second = first.with_name("smollm2-135m-twin.gguf")
    if not second.exists():
        shutil.copy(first, second)
        with second.open("r+b") as file:
            file.seek(file.read(4096).index(b"Instruct"))
            file.write(b"i")
    return {"architect": first, "editor": second}


def _session(server_of: Callable[[str], Server]) -> list[Timed]:
    chats = {name: [system(prose(name, PREFIX_CHARACTERS))] for name in ("architect", "editor")}
    replies = []
    for turn in range(4):
        for name, chat in chats.items():
            chat.append(user(f"This is step {turn}. What should change next, and why?"))
            replies.append(timed(server_of(name), name, chat))
            chat.append(assistant(replies[-1].text))
    return replies


def architect_and_editor(repeats: int) -> Iterator[Result]:
    files, sessions, loads = twins(), defaultdict(list), []
    for _ in range(repeats):
        with contextlib.ExitStack() as stack:
            bare = {
                n: stack.enter_context(contextlib.closing(Bare(entry(p)["cmd"])))
                for n, p in files.items()
            }
            sessions[NEVER].append(_session(lambda name, bare=bare: bare[name].ready()))
        with contextlib.closing(ByHand(files)) as by_hand:
            loads += [by_hand.load(name) for name in [*files] * 3]
        for name, start in swappers().items():
            with start(files) as server:
                sessions[name].append(_session(lambda _, server=server: server))

    evaluated = {
        name: [sum(reply.evaluated for reply in run) for run in runs if run[0].evaluated]
        for name, runs in sessions.items()
    }
    title = "Architect and editor, 8 turns"
    yield Result(
        title, "tokens evaluated", evaluated, [Target("swapper", NEVER, 1.02)], charted=True
    )
    waits = {
        name: [r.first_token * 1000 for run in runs for r in run[2:]]
        for name, runs in sessions.items()
    }
    waits = {FLOOR: [median(loads) * 1000 + wait for wait in waits[NEVER]], **waits}
    targets = [Target("swapper", FLOOR, 1.1), Target("swapper", "router mode", 1 / 3)]
    yield Result("First token after a swap", "ms", waits, targets, charted=True)


def uncached_swap(repeats: int) -> Iterator[Result]:
    files, samples = twins(), defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(start(files)) for name, start in swappers().items()}
        by_hand = stack.enter_context(contextlib.closing(ByHand(files)))
        for number, model in enumerate([*files] * (1 + 5 * repeats)):
            prompt, began = prose(number, 20), time.perf_counter()
            by_hand.load(model)
            timed(by_hand.server, model, prompt, max_tokens=1)
            samples["by hand"].append((time.perf_counter() - began) * 1000)
            for name, server in servers.items():
                samples[name].append(timed(server, model, prompt, max_tokens=1).first_token * 1000)
    warmed = {name: values[2:] for name, values in samples.items()}
    yield Result(
        "Swap for an uncached 1-token request", "ms", warmed, [Target("swapper", "by hand", 1.05)]
    )


def _evict_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _swap_behind(swapper: Swapper, tokens: int, cold: Path | None) -> float:
    """Milliseconds from the end of the running reply to the next model's answer."""
    with (
        ThreadPoolExecutor() as pool,
        swapper.stream("architect", max_tokens=tokens, ignore_eos=True) as running,
    ):
        if cold:
            _evict_from_page_cache(cold)
        waiting = pool.submit(lambda: (swapper.chat("editor", max_tokens=1), time.perf_counter()))
        running.rest()
        drained_at = time.perf_counter()
        return (waiting.result()[1] - drained_at) * 1000


def cold_swap(repeats: int) -> Iterator[Result]:
    if not hasattr(os, "posix_fadvise"):
        return
    files, samples = twins(), defaultdict(list)
    cases = {
        "warm": (80, None),
        "swapper": (80, files["editor"]),
        "cold, with no drain": (1, files["editor"]),
    }
    with running_swapper(
        {name: entry(path) for name, path in files.items()}, holdTurns=False
    ) as swapper:
        _swap_behind(swapper, 1, None)
        for _ in range(2 * repeats):
            for name, case in cases.items():
                samples[name].append(_swap_behind(swapper, *case))
    title = "Swap behind a drain, weights not in the page cache"
    yield Result(title, "ms", samples, [Target("swapper", "warm", 1.15)])


def two_agents(repeats: int) -> Iterator[Result]:
    slow = {"cmd": f"sh -c 'sleep {LOAD_SECONDS - 0.06}; exec {llama_command('tiny-a')}'"}
    loads, longest, costs = [], [], []
    for _ in range(repeats):
        with running_swapper({"a": slow, "b": slow}) as swapper, ThreadPoolExecutor() as pool:

            def agent(name: str, swapper: Swapper = swapper) -> list[float]:
                calls = ((timed(swapper, name, prose(n, 200)), time.sleep(0.05)) for n in range(20))
                return [reply.first_token for reply, _ in calls]

            longest.append(max(max(waits) for waits in pool.map(agent, "ab")))
            loads.append(swapper.loads())
            requests = swapper.http.get("/api/requests").json()["requests"]
            costs.append(max(request["seconds"]["load"] for request in requests))
    title = "Two agents, 20 calls each, 1.5 s loads"
    yield Result(
        title, "loads", {"swapper": loads, "calls": [40]}, [Target("swapper", "calls", 8 / 40)]
    )
    waits = {"swapper": longest, "swap cost": costs}
    yield Result("The same: longest wait", "s", waits, [Target("swapper", "swap cost", 5)])
