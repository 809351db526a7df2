"""Swaps with caches of over 1 GiB: their time, their writes to the disk, and their memory."""

import contextlib
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import contenders
from benchmarks.contenders import Files
from benchmarks.report import Result, Target
from benchmarks.timing import Timed, in_turn, sampling, timed
from tests.support.disks import ram_taken
from tests.support.servers import ROOT, Bare, Swapper, assistant, llama, system, user, wait_until
from tests.support.texts import prose

MIB = 1 << 20
RAM = Path("/dev/shm")
BY_HAND = "by hand"
ROUTER = "router mode"
TURNS = 20
SETTLING = 3  # seconds
MOST_WRITTEN = 100  # MiB in those turns, which is a tenth of one snapshot


@dataclass(frozen=True)
class Setting:
    files: Files  # two random models, with a token to each character
    tokens: int  # of each one's system prompt
    bytes_per_token: int
    more_flags: str = ""

    @property
    def flags(self) -> str:
        return f"-c {self.tokens + 2048} -np 1 {self.more_flags}"

    @property
    def tier(self) -> int:
        """Room for both snapshots and one that is being written."""
        return 4 * self.tokens * self.bytes_per_token


class Floor:
    """The least that a swap can do: save to RAM, stop, start with no warm-up, restore."""

    def __init__(self, setting: Setting, folder: Path) -> None:
        flags = f"{setting.flags} --slot-save-path {folder} --cache-ram 0 --no-warmup"
        self._commands = {name: llama(path, flags)["cmd"] for name, path in setting.files.items()}
        self._folder, self._loaded, self._is_saved, self._saves = folder, "", True, 0
        self._latest: dict[str, str] = {}
        self.server: Bare | None = None

    def save(self) -> None:
        if not self._is_saved:
            self._saves, self._is_saved = self._saves + 1, True
            self._latest[self._loaded] = f"{self._saves}.kv"
            self._call("save")

    def tidy(self) -> None:
        """Freeing a file takes time too, which the floor is spared."""
        for path in list(self._folder.iterdir()):
            if path.name not in self._latest.values():
                path.unlink()

    def swap_to(self, model: str) -> None:
        self.save()
        self.close()
        self._loaded, self._is_saved = model, False
        self.server = Bare(self._commands[model], listen_for="listening on")
        self.server.http.timeout = contenders.LONGEST_REPLY
        if model in self._latest:
            self._call("restore")

    def _call(self, action: str) -> None:
        body = {"filename": self._latest[self._loaded]}
        self.server.http.post(f"/slots/0?action={action}", json=body).raise_for_status()

    def close(self) -> None:
        if self.server:
            self.server.stop()


@contextlib.contextmanager
def _swapper(setting: Setting, folder: Path, **config) -> Iterator[Swapper]:
    models = {name: llama(path, setting.flags) for name, path in setting.files.items()}
    with contextlib.closing(Swapper(folder, {"models": models, **config})) as server:
        server.http.timeout = contenders.LONGEST_REPLY
        yield server


def _written(swapper: Swapper) -> float:
    """MiB by the kernel's count, for it and all its servers."""
    family = [psutil.Process(swapper.process.pid), *swapper.descendants()]
    return sum(process.io_counters().write_bytes for process in family) / MIB


def _written_by_its_end(swapper: Swapper) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    swapper.stop()
    return (resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - before) * 512 / MIB


class Run:
    def __init__(self, setting: Setting, stack: contextlib.ExitStack) -> None:
        # Not in /tmp, which may lie in RAM.
        disk, ram = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=parent)))
            for parent in (ROOT / ".local", RAM)
        )
        (ram / "floor").mkdir()
        config = {"snapshots": {"memory": setting.tier, "memoryDir": str(ram)}, "logLevel": "debug"}
        self.setting = setting
        self.floor = Floor(setting, ram / "floor")
        stack.callback(self.floor.close)
        self.ours = stack.enter_context(_swapper(setting, disk / "swapper", **config))
        self.tier_sizes = stack.enter_context(sampling(lambda: ram_taken(ram), 0.02))
        self.chats = defaultdict(list)

    def ask(self, name: str, model: str) -> tuple[float, Timed]:
        """The conversation's next turn, and the seconds to its first token."""
        chat = self.chats[name, model]
        chat += (
            [user("Next.")] if chat else [system(prose(model, self.setting.tokens)), user("Go.")]
        )
        began = time.perf_counter()
        if name == BY_HAND:
            self.floor.swap_to(model)
        swapped = time.perf_counter() - began
        server = self.floor.server if name == BY_HAND else self.ours
        reply = timed(server, model, chat, max_tokens=2)
        chat.append(assistant(reply.text))
        return swapped + reply.first_token, reply

    def rest(self, name: str) -> None:
        """Until the idle model is saved, and a little longer: in a virtual machine, RAM that has
        just been freed is quicker to take, which would favour whoever comes next."""
        if name == BY_HAND:
            self.floor.save()
            self.floor.tidy()
        else:
            self.wait_for_save()
        time.sleep(SETTLING)

    def wait_for_save(self) -> None:
        saves = self.ours.log.count("snapshot saved")
        wait_until(lambda: self.ours.log.count("snapshot saved") > saves, "a save ahead")


def _evaluated_in_full(reply: Timed, setting: Setting) -> bool:
    return reply.evaluated > setting.tokens // 2


def measure(setting: Setting, repeats: int) -> Iterator[Result]:
    first, second = setting.files
    rested = defaultdict(list)
    at_once = defaultdict(list)
    memory = []
    misses = dict.fromkeys((BY_HAND, "swapper"), 0)
    with contextlib.ExitStack() as stack:
        run = Run(setting, stack)
        names = list(misses)
        for number in range(TURNS // 2 * repeats):
            for name in in_turn(names, number):
                for model, samples in ((first, rested), (second, at_once)):
                    seconds, reply = run.ask(name, model)
                    if number:  # in the first round nobody has a cache
                        samples[name].append(seconds)
                        misses[name] += _evaluated_in_full(reply, setting)
                run.rest(name)
            memory.append(psutil.Process(run.ours.process.pid).memory_info().rss / MIB)
            if 2 * (number + 1) == TURNS:
                written = {"swapper": [_written(run.ours)]}
        cached = _cached(run, second, repeats)
        at_end = {"swapper": [_written_by_its_end(run.ours)]}
        run.ours.start()
        run.ours.http.timeout = contenders.LONGEST_REPLY
        replies = [run.ask("swapper", model)[1] for model in setting.files]
        lost = sum(_evaluated_in_full(reply, setting) for reply in replies)
        size = min(path.stat().st_size for path in run.ours.snapshots()) >> 20
        with contenders.router_mode(setting.files, setting.flags) as router:
            router.chat(second)
            reply = timed(router, first, run.chats["swapper", first][:-1], max_tokens=2)
            at_once[ROUTER].append(reply.first_token)
    title, floor = f"Caches of {size:,} MiB", [Target("swapper", BY_HAND, 1.05)]
    yield Result(f"{title}: first token after a swap", "s", at_once, floor, headline=True)
    yield Result(f"{title}: the same when the old model has been idle", "s", rested, floor)
    yield Result(f"{title}: first token of a cached request", "ms", cached, floor)
    little = [Target("swapper", None, MOST_WRITTEN)]
    yield Result(f"{title}: written to the disk in {TURNS} turns", "MiB", written, little)
    yield Result(f"{title}: written in all, with the shutdown", "MiB", at_end)
    counts = {name: [count] for name, count in misses.items()} | {"swapper, restarted": [lost]}
    none = [Target("swapper", None, 0), Target("swapper, restarted", None, 0)]
    yield Result(f"{title}: turns that lost their cache", "", counts, none)
    own = {"after 4 turns": [memory[1]], "at most": [max(memory)]}
    yield Result(
        f"{title}: swapper's memory", "MiB", own, [Target("at most", "after 4 turns", 1.05)]
    )
    tier = {"at most": [max(run.tier_sizes) / MIB], "its size": [setting.tier / MIB]}
    yield Result(f"{title}: the RAM tier", "MiB", tier, [Target("at most", "its size", 1)])


def _cached(run: Run, model: str, repeats: int) -> dict[str, list[float]]:
    """The last turn again, from the slot."""
    servers, samples = {BY_HAND: run.floor.server, "swapper": run.ours}, defaultdict(list)
    for number in range(15 * repeats):
        for name in in_turn(list(servers), number):
            reply = timed(servers[name], model, run.chats[name, model][:-1], max_tokens=1)
            samples[name].append(reply.first_token * 1000)
    return samples


def full_size_swap(repeats: int) -> Iterator[Result]:
    if not RAM.is_dir():
        print(f"Left out: the floor needs {RAM}, and the count of writes needs Linux.")
        return
    yield from measure(on_a_cpu(), repeats)


def on_a_cpu() -> Setting:
    """The cache of a 32B model, with next to no weights, so that the cache's time shows most.

    For the same reason it has no flash attention, with which a short turn takes four times as long.
    """
    return Setting(contenders.wide_twins(), 4100, 256 << 10, "-fa off")
