"""What swapper itself costs: latency, CPU and memory."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles
from typing import Any

import httpx
import msgspec
import psutil

from benchmarks.contenders import all_swappers, entries, never_swapped, running, running_swapper
from benchmarks.report import Result, Target, unequal_work
from benchmarks.timing import in_turn, timed
from swapper.cache.snapshots import files
from tests.support.servers import Bare, Server, Swapper, assistant, fake, llama, model_file, user
from tests.support.texts import prose

HERE = Path(__file__).parent
PACED = shlex.join([sys.executable, str(HERE / "paced_upstream.py")]) + " --port ${PORT}"
BARE_RELAY = "bare relay"
DIRECT = "direct"
ROUTER = "router mode"


def cpu_seconds(server: Bare | Swapper) -> float:
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def bare_relay_to(upstream: Server) -> contextlib.AbstractContextManager[Bare]:
    words = [sys.executable, str(HERE / "bare_relay.py"), "${PORT}", upstream.url]
    return running(shlex.join(words))


@contextlib.contextmanager
def _bare_relay(upstream_command: str) -> Iterator[Bare]:
    with running(upstream_command) as upstream, bare_relay_to(upstream) as relay:
        yield relay


def add_snapshots(swapper: Swapper, model: str, count: int) -> None:
    """Links to one real snapshot, each described as another conversation of the same model."""
    swapper.chat(model, "Seed.", max_tokens=1)
    swapper.stop()
    real = min(files.scan(swapper.snapshots()[0].parent), key=lambda snapshot: snapshot.size)
    for number in range(count):
        text = b"\x1euser\x1f" + prose(number, 2000).encode()
        record = msgspec.structs.replace(real.record, text=text, conversation=f"{number:08x}")
        copy = dataclasses.replace(real, record=record, path=real.path.with_stem(f"{number:016x}"))
        os.link(real.path, copy.path)
        files.describe(copy)
    swapper.start()


def first_tokens(
    title: str, servers: dict[str, Server], model: str, chat: list[Any], rounds: int
) -> Iterator[Result]:
    """One request again and again. `servers` must hold swapper and the bare relay."""
    samples = defaultdict(list)
    work = defaultdict(list)
    for server in servers.values():
        timed(server, model, chat, max_tokens=1)
    for number in range(rounds):
        for name in in_turn(list(servers), number):
            reply = timed(servers[name], model, chat, max_tokens=1)
            samples[name].append(reply.first_token * 1000)
            work[name].append(reply.tokens)
    beside = [name for name in (DIRECT, ROUTER) if name in servers]
    yield Result(title, "ms", samples, [Target("swapper", BARE_RELAY, 1.1)], beside=beside)
    yield unequal_work(title, work["swapper"], work[BARE_RELAY])


def cached_first_token(repeats: int) -> Iterator[Result]:
    """The prompt is short, as that is where a proxy's own time shows most."""
    model, question = {"a": model_file("smollm2-135m")}, user("What is the capital of France?")
    # This model's context can't hold 400 kB. Its template drops reasoning, but swapper reads it.
    thoughts = assistant("Paris.") | {"reasoning_content": prose(1, 400_000)}
    with (
        never_swapped(model) as bare,
        _bare_relay(entries(model)["a"]["cmd"]) as relay,
        all_swappers(model) as servers,
    ):
        title = "First token of a cached request"
        rounds = 25 * repeats
        ours = {DIRECT: bare["a"], BARE_RELAY: relay}
        ours |= {name: servers[name] for name in ("swapper", ROUTER)}
        yield from first_tokens(title, ours | servers, "a", [question], rounds)
        long_chat = [question, thoughts, user("Why?")]
        yield from first_tokens(f"{title}, 400 kB body", ours, "a", long_chat, rounds)
        add_snapshots(servers["swapper"], "a", 1000)
        yield from first_tokens(f"{title}, 1,000 snapshots", ours, "a", [question], rounds)


async def delays_of_streams(server: Server, streams: int, tokens: int) -> list[float]:
    body = json.dumps(server.body("a", stream=True, max_tokens=tokens))
    request = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
    request += f"content-length: {len(body)}\r\n\r\n{body}"
    delays: list[float] = []

    async def listen() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
        writer.write(request.encode())
        data = b""
        while b"[DONE]" not in data:
            data, now = await reader.read(65536), time.monotonic()
            delays.extend(now - float(sent) for sent in re.findall(rb"@([\d.]+)@", data))
        writer.close()

    await asyncio.gather(*(listen() for _ in range(streams)))
    return delays


@contextlib.contextmanager
def _relays() -> Iterator[dict[str, Bare | Swapper]]:
    with _bare_relay(PACED) as bare, running_swapper({"a": {"cmd": PACED}}) as swapper:
        timed(swapper, "a", "Load it.", max_tokens=1)
        yield {BARE_RELAY: bare, "swapper": swapper}


def many_streams(repeats: int) -> Iterator[Result]:
    late, cpu = defaultdict(list), defaultdict(list)
    with _relays() as relays, running(PACED) as direct:  # which shows how noisy the machine is
        servers = {DIRECT: direct, **relays}
        for number in range(8 * repeats):
            for name in in_turn(list(servers), number):
                before = cpu_seconds(server := servers[name])
                delays = asyncio.run(delays_of_streams(server, streams=32, tokens=150))
                if name in relays:
                    cpu[name].append((cpu_seconds(server) - before) / len(delays) * 1e6)
                late[name].append(quantiles(delays, n=100)[-1] * 1000)
    title, gap = "32 streams of 50 tokens/s", "the gap between tokens"
    yield Result(
        f"{title}: 99th percentile of delay",
        "ms",
        {**late, gap: [20]},
        [Target("swapper", gap, 0.25)],
    )
    yield Result("The same: CPU a token", "µs", cpu, [Target("swapper", BARE_RELAY, 1.2)])


def _cost_per_request(swapper: Swapper, requests: int, waiting: int) -> float:
    """swapper's CPU milliseconds a request, when they come `waiting` at a time."""
    swapper.chat("a", max_tokens=1)
    before = cpu_seconds(swapper)
    for _ in range(requests // waiting):
        for client in [swapper.send_only("a", max_tokens=1) for _ in range(waiting)]:
            with client:
                assert client.recv(65536).startswith(b"HTTP/1.1 200")
    return (cpu_seconds(swapper) - before) / requests * 1000


def scaling(repeats: int) -> Iterator[Result]:
    samples = defaultdict(list)
    sizes = {"100 of each": (100, 100, 100), "1,000 models": (1000, 100, 100)}
    sizes |= {"1,000 sessions": (100, 1000, 100), "1,000 queued": (100, 100, 1000)}
    with contextlib.ExitStack() as stack:
        swappers = {}
        for name, (models, sessions, _) in sizes.items():
            config = {f"m{number}": fake() for number in range(models - 1)} | {"a": llama()}
            swappers[name] = stack.enter_context(running_swapper(config))
            add_snapshots(swappers[name], "a", sessions)
        for number in range(repeats):
            for name in in_turn(list(sizes), number):
                samples[name].append(_cost_per_request(swappers[name], 1000, sizes[name][2]))
    first, *larger = sizes
    yield Result(
        "Ten times the size: CPU a request",
        "ms",
        samples,
        [Target(name, first, 2) for name in larger],
    )


def footprint(repeats: int) -> Iterator[Result]:
    with _relays() as relays:
        sizes = {
            name: [psutil.Process(r.process.pid).memory_info().rss / 2**20]
            for name, r in relays.items()
        }
        commands = {
            "importing the server": ["-c", "import swapper.cli.serve"],
            "swapper": ["-m", "swapper", "status", "--url", relays["swapper"].url],
        }
        starts = defaultdict(list)
        for name, words in [*commands.items()] * 3 * repeats:
            began = time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, capture_output=True)
            starts[name].append((time.perf_counter() - began) * 1000)
    yield Result("Resident memory, idle", "MiB", sizes, [Target("swapper", BARE_RELAY, 1.5)])
    yield Result(
        "The status command", "ms", starts, [Target("swapper", "importing the server", 0.5)]
    )
