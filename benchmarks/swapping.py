"""What a swap costs, with real llama-servers."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import contenders
from benchmarks.contenders import ByHand, Files, hybrids, never_swapped, twins
from benchmarks.report import Result, Target, near_floor, unequal_work
from benchmarks.timing import Timed, in_turn, model_pids, timed
from tests.support.servers import Swapper, assistant, drop_from_page_cache, system, user
from tests.support.texts import prose

NEVER = "never swapped"
FLOOR = "bare load + never swapped"
BY_HAND = "by hand"
PREFIX_TOKENS = 2000
PREFIX_CHARACTERS = 13_800  # as many tokens of SmolLM2
TURNS = 8


@dataclass
class Session:
    replies: list[Timed] = field(default_factory=list)
    pids: set[int] = field(default_factory=set)


def converse(
    files: Files, prefix: int, turns: int, *, is_hybrid: bool = False
) -> tuple[dict[str, Session], list[float]]:
    """Each contender's session, and the seconds of a bare load beside each turn."""
    with (
        never_swapped(files) as bare,
        contenders.all_swappers(files, others=not is_hybrid) as servers,
        contextlib.closing(ByHand(files)) as by_hand,
    ):
        sessions, loads = {name: Session() for name in (NEVER, *servers)}, []
        chats = {(name, m): [system(prose(m, prefix))] for name in sessions for m in files}
        for turn in range(turns):
            model = list(files)[turn % len(files)]
            for name in in_turn([BY_HAND, *sessions], turn):
                if name == BY_HAND:
                    loads.append(by_hand.swap_to(model)[1])
                    continue
                server, chat = servers.get(name, bare[model]), chats[name, model]
                if is_hybrid and turn >= turns - len(files):  # an edit, which needs a checkpoint
                    del chat[-2:]
                chat.append(user(f"This is step {turn}. What should change next, and why?"))
                sessions[name].replies.append(reply := timed(server, model, chat))
                sessions[name].pids |= model_pids(server) or {server.process.pid}
                chat.append(assistant(reply.text))
    return sessions, loads


def architect_and_editor(repeats: int) -> Iterator[Result]:
    yield from _take_turns("Architect and editor", repeats, is_hybrid=False)


def hybrid_models(repeats: int) -> Iterator[Result]:
    yield from _take_turns("The same with hybrid models", repeats, is_hybrid=True)


def _take_turns(title: str, repeats: int, *, is_hybrid: bool) -> Iterator[Result]:
    files, prefix = (hybrids(), PREFIX_TOKENS) if is_hybrid else (twins(), PREFIX_CHARACTERS)
    evaluated, loads, waits = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        sessions, bare_loads = converse(files, prefix, TURNS, is_hybrid=is_hybrid)
        # In the first two turns nobody has a cache.
        for load, reply in zip(bare_loads[2:], sessions[NEVER].replies[2:], strict=True):
            waits[FLOOR].append(load + reply.first_token)
        for name, session in sessions.items():
            waits[name] += [reply.first_token for reply in session.replies[2:]]
            loads[name].append(len(session.pids))
            if session.replies[0].evaluated:
                evaluated[name].append(sum(reply.evaluated for reply in session.replies))
    targets = [Target("swapper", NEVER, 1.02)]
    yield Result(f"{title}: tokens evaluated in 8 turns", "", evaluated, targets, headline=True)
    targets = [Target("swapper", FLOOR, 1.1), Target("swapper", "router mode", 1 / 3)]
    yield Result(f"{title}: first token after a swap", "s", waits, targets, headline=True)
    yield Result(f"{title}: loads", "", loads)


def uncached_swap(repeats: int) -> Iterator[Result]:
    yield from swap_uncached(twins(), 10 * repeats)


def swap_uncached(files: Files, rounds: int) -> Iterator[Result]:
    swaps = defaultdict(list)
    work = defaultdict(list)
    with contenders.all_swappers(files) as servers, contextlib.closing(ByHand(files)) as by_hand:
        for number, model in enumerate([*files] * (1 + rounds)):
            for name in in_turn([BY_HAND, *servers], number):
                stop, load = by_hand.swap_to(model) if name == BY_HAND else (0, 0)
                server = servers.get(name, by_hand.server)
                reply = timed(server, model, prose(number, 20), max_tokens=1)
                whole = stop + load + reply.first_token
                stop += reply.server_timing.get("queue", 0)
                load += reply.server_timing.get("load", 0)
                if number >= len(files):  # each model has been loaded once
                    swaps[name].append((whole * 1000, stop * 1000, load * 1000))
                    work[name].append({**reply.tokens, "waited for a load": load > 0})
    title = "Swap for an uncached 1-token request"
    wholes = {name: [whole for whole, _, _ in rows] for name, rows in swaps.items()}
    yield Result(title, "ms", wholes, near_floor(BY_HAND, 1.05))
    parts = defaultdict(list)
    for name in (BY_HAND, "swapper"):
        for whole, stop, load in swaps[name]:
            for part, value in (("stop", stop), ("load", load), ("ask", whole - stop - load)):
                parts[f"{name}, {part}"].append(value)
    yield Result("The same, in parts", "ms", parts)
    yield unequal_work(title, work["swapper"], work[BY_HAND])


def _swap_behind(swapper: Swapper, tokens: int, cold: Path | None) -> float:
    """Milliseconds from the end of the running reply to the next model's answer."""
    with (
        ThreadPoolExecutor() as pool,
        swapper.stream("architect", max_tokens=tokens, ignore_eos=True) as running,
    ):
        if cold:
            drop_from_page_cache(cold)
        waiting = pool.submit(lambda: (swapper.chat("editor", max_tokens=1), time.perf_counter()))
        running.rest()
        drained_at = time.perf_counter()
        return (waiting.result()[1] - drained_at) * 1000


def cold_swap(repeats: int) -> Iterator[Result]:
    if not hasattr(os, "posix_fadvise"):
        print("Left out: only Linux lets a program drop one file from the page cache.")
        return
    files, samples = twins(), defaultdict(list)
    cases = {
        "warm": (40, None),
        "cold": (40, files["editor"]),
        "cold, with no drain": (1, files["editor"]),
    }
    with contenders.swapper(files, holdTurns=False) as swapper:
        _swap_behind(swapper, 1, None)
        for number in range(4 * repeats):
            for name in in_turn(list(cases), number):
                samples[name].append(_swap_behind(swapper, *cases[name]))
    title = "Swap behind a drain, by whether the weights are in the page cache"
    yield Result(title, "ms", samples, [Target("cold", "warm", 1.15)])
