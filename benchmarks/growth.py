"""swapper's CPU time and memory at the usual size of a thing, and at ten times that."""

import contextlib
import json
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.contenders import running_swapper
from benchmarks.overhead import add_snapshots, cpu_seconds
from benchmarks.report import Result, Target
from tests.support.servers import Swapper, fake, llama, user, wait_until
from tests.support.texts import prose

MOST_GROWTH = 12
Measured = tuple[Swapper, Callable[[], None]]  # set up, with the work that counts
Workload = Callable[[contextlib.ExitStack, int], Measured]


def _bodies(messages: int, length: int) -> Workload:
    def set_up(stack: contextlib.ExitStack, times: int) -> Measured:
        swapper = stack.enter_context(running_swapper({"a": fake("--slots 1")}))
        swapper.chat("a")
        body = json.dumps(swapper.body("a", [user("x" * length)] * (messages * times))).encode()

        def work() -> None:
            for _ in range(3):
                swapper.http.post("/v1/chat/completions", content=body).raise_for_status()

        return swapper, work

    return set_up


def _gate(stack: contextlib.ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory())) / "gate"


def _open_requests(swapper: Swapper) -> int:
    time.sleep(0.5)  # asking costs the server CPU too
    return sum(model["queued"] + model["in_flight"] for model in swapper.status()["models"])


def _leaving(model: str) -> Workload:
    """Clients wait for a slot of "a", or for the turn of "b". The last to come leave first."""

    def set_up(stack: contextlib.ExitStack, times: int) -> Measured:
        swapper = stack.enter_context(running_swapper({"a": fake("--slots 1"), "b": fake()}))
        stack.enter_context(swapper.stream("a", gate=str(_gate(stack))))

        def work() -> None:
            clients = [swapper.send_only(model) for _ in range(990 * times)]
            wait_until(lambda: _open_requests(swapper) > len(clients))
            for client in reversed(clients):
                client.close()
            wait_until(lambda: _open_requests(swapper) == 1)

        return swapper, work

    return set_up


def _waiting_models(stack: contextlib.ExitStack, times: int) -> Measured:
    models, gate = {f"m{number}": fake() for number in range(30 * times + 1)}, _gate(stack)
    swapper = stack.enter_context(running_swapper(models))
    first, *others = models
    stack.enter_context(swapper.stream(first, gate=str(gate)))

    def work() -> None:
        clients = [stack.enter_context(swapper.send_only(name)) for name in others]
        gate.touch()
        for client in clients:
            client.settimeout(None)
            assert client.recv(12) == b"HTTP/1.1 200"

    return swapper, work


def _callers(stack: contextlib.ExitStack, times: int) -> Measured:
    keys = [f"key-number-{number}-" for number in range(60 * times)]
    config = {"apiKeys": [{"key": key} for key in keys]}
    swapper = stack.enter_context(running_swapper({"a": fake("--slots 1")}, **config))
    callers = [{"authorization": f"Bearer {key}"} for key in keys]
    gate = _gate(stack)
    stack.enter_context(swapper.stream("a", headers=callers[0], gate=str(gate)))

    def work() -> None:
        clients = [stack.enter_context(swapper.send_only("a", headers=key)) for key in callers * 5]
        gate.touch()
        for client in clients:
            client.settimeout(None)
            assert client.recv(12) == b"HTTP/1.1 200"

    return swapper, work


def _conversations(stack: contextlib.ExitStack, times: int) -> Measured:
    swapper = stack.enter_context(running_swapper({"a": llama(), "b": llama("tiny-b")}))
    add_snapshots(swapper, "a", 3000 * times)

    def work() -> None:
        for number in range(100):
            swapper.chat("b" if number % 10 == 9 else "a", prose(number, 300))
            swapper.status()

    return swapper, work


WORKLOADS: dict[str, Workload] = {
    "30 models that wait, and are served": _waiting_models,
    "60 callers with 5 requests each": _callers,
    "100 requests and 20 swaps among 3,000 stored conversations": _conversations,
    "3 bodies of 20,000 short messages": _bodies(20_000, 1),
    "3 bodies of 6 MB of text": _bodies(60, 100_000),
    "990 clients that leave a model's queue": _leaving("b"),
    "990 clients that leave a slot's queue": _leaving("a"),
}


def _peak_mib(swapper: Swapper) -> float:
    status = Path(f"/proc/{swapper.process.pid}/status")
    if not status.exists():
        return psutil.Process(swapper.process.pid).memory_info().rss / 2**20
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


def growth(repeats: int) -> Iterator[Result]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    for title, workload in WORKLOADS.items():
        cpu, memory = defaultdict(list), defaultdict(list)
        for name, times in [("usual", 1), ("ten times", 10)] * repeats:
            with contextlib.ExitStack() as stack:
                swapper, work = workload(stack, times)
                before = cpu_seconds(swapper)
                work()
                cpu[name].append((cpu_seconds(swapper) - before) * 1000)
                memory[name].append(_peak_mib(swapper))
        targets = [Target("ten times", "usual", MOST_GROWTH)]
        yield Result(f"{title}: CPU", "ms", cpu, targets)
        yield Result(f"{title}: peak memory", "MiB", memory, targets)
