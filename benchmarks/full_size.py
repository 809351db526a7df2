"""Swaps with caches of over 1 GiB: their time, their writes to the disk, and their memory."""

import contextlib
import mmap
import re
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks import contenders
from benchmarks.contenders import Files
from benchmarks.overhead import BARE_RELAY, DIRECT, ROUTER, bare_relay_to, first_tokens
from benchmarks.report import Result, Target, near_floor, unequal_work
from benchmarks.timing import Timed, in_turn, sampling, timed
from tests.support.disks import ram_taken
from tests.support.servers import ROOT, Bare, Swapper, assistant, llama, system, user, wait_until
from tests.support.texts import prose

MIB = 1 << 20
RAM = Path("/dev/shm")
LEFT_OUT = "The swaps of large caches are left out, as they need Linux and /dev/shm."
BY_HAND = "by hand"
STOP = "save and stop"
TURNS = 20
SETTLING = 3  # seconds
MOST_WRITTEN = 100  # MiB in those turns, which is a tenth of one snapshot
_MOVE = re.compile(r"snapshot (saved|restored) \((\d+) tokens, .*, (\w+)\)")  # in swapper's log
_ANSWERED = "/v1/chat/completions 200"

Move = tuple[str, int, str]  # saved or restored, the tokens, and the tier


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


@dataclass(frozen=True)
class Turn:
    parts: dict[str, float]  # the seconds of each step up to its first token
    reply: Timed
    moves: list[Move]  # that it has waited for

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def work(self) -> dict[str, object]:
        return {**self.reply.tokens, "moves": self.moves}


class Floor:
    """The least that a swap can do: save to RAM, stop, start with no warm-up, restore."""

    def __init__(self, setting: Setting, folder: Path) -> None:
        flags = f"{setting.flags} --slot-save-path {folder} --cache-ram 0 --no-warmup"
        self._commands = {name: llama(path, flags)["cmd"] for name, path in setting.files.items()}
        self._folder = folder
        self._loaded = ""
        self._is_saved = True
        self._latest: dict[str, str] = {}  # the file of each model
        self.moves: list[Move] = []
        self.server: Bare | None = None

    def save(self) -> None:
        """The file before is deleted in the background, so the next server can have its RAM."""
        if self._is_saved:
            return
        self._is_saved = True
        older = self._latest.get(self._loaded)
        self._latest[self._loaded] = f"{len(self.moves)}.kv"
        self.moves.append(("saved", self._call("save")["n_saved"], "ram"))
        if older:
            threading.Thread(target=(self._folder / older).unlink, args=[True]).start()

    def swap_to(self, model: str) -> dict[str, float]:
        """Returns the seconds of each step."""
        began = time.perf_counter()
        self.save()
        self.close()
        stopped = time.perf_counter()
        self._loaded = model
        self._is_saved = False
        self.server = Bare(self._commands[model], listen_for="listening on")
        self.server.http.timeout = contenders.LONGEST_REPLY
        # A full pipe would keep the server from ending.
        threading.Thread(target=self.server.process.stderr.read, daemon=True).start()
        loaded = time.perf_counter()
        if model in self._latest:
            self.moves.append(("restored", self._call("restore")["n_restored"], "ram"))
        restored = time.perf_counter()
        return {STOP: stopped - began, "load": loaded - stopped, "restore": restored - loaded}

    def _call(self, action: str) -> dict[str, int]:
        body = {"filename": self._latest[self._loaded]}
        reply = self.server.http.post(f"/slots/0?action={action}", json=body)
        return reply.raise_for_status().json()

    def close(self) -> None:
        if self.server:
            self.server.stop()


def _ram_in_use(size: int) -> mmap.mmap:
    """RAM whose pages have all been written. Close it just before a save, which then gets them.

    A virtual machine hands RAM back to its host once that has been free for a few seconds, and
    writing to such RAM takes several times as long. Which kind a save gets would be left to chance.
    """
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):  # so that it is freed before swapper begins to save ahead
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    for at in range(0, size, mmap.PAGESIZE):
        block[at] = 1
    return block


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
    import resource  # Windows has none, and imports this file for the GPU check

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
        config = {
            "snapshots": {"memory": setting.tier, "memoryDir": str(ram)},
            "ahead": False,  # or it would swap back during each rest
            "keepAliveAfter": 0,  # or a first turn's Server-Timing would come in a comment
            "logLevel": "debug",
        }
        self.setting = setting
        self.floor = Floor(setting, ram / "floor")
        stack.callback(self.floor.close)
        self.ours = stack.enter_context(_swapper(setting, disk / "swapper", **config))
        self.tier_sizes = stack.enter_context(sampling(lambda: ram_taken(ram), 0.02))
        self.chats = defaultdict(list)

    def ask(self, name: str, model: str) -> Turn:
        """The conversation's next turn."""
        chat = self.chats[name, model]
        chat += (
            [user("Next.")] if chat else [system(prose(model, self.setting.tokens)), user("Go.")]
        )
        turn = self._ask_by_hand(model, chat) if name == BY_HAND else self._ask_ours(model, chat)
        chat.append(assistant(turn.reply.text))
        return turn

    def _ask_by_hand(self, model: str, chat: list[dict[str, str]]) -> Turn:
        earlier = len(self.floor.moves)
        parts = self.floor.swap_to(model)
        reply = timed(self.floor.server, model, chat, max_tokens=2)
        return Turn({**parts, "ask": reply.first_token}, reply, self.floor.moves[earlier:])

    def _ask_ours(self, model: str, chat: list[dict[str, str]]) -> Turn:
        earlier = len(self.ours.log)
        reply = timed(self.ours, model, chat, max_tokens=2)
        wait_until(lambda: _ANSWERED in self.ours.log[earlier:], "the request's line in the log")
        found = _MOVE.findall(self.ours.log[earlier:].partition(_ANSWERED)[0])
        moves = [(action, int(tokens), tier) for action, tokens, tier in found]
        waits = reply.server_timing
        parts = {STOP: waits["queue"], "load": waits["load"], "restore": waits["restore"]}
        return Turn({**parts, "ask": reply.first_token - sum(parts.values())}, reply, moves)

    def swap_twice(self, name: str) -> tuple[Turn, Turn]:
        """A swap from a model that has been idle, another one at once, and then a rest."""
        first, second = self.setting.files
        with _ram_in_use(self.setting.tier // 3):
            rested = self.ask(name, first)
        at_once = self.ask(name, second)
        self._rest(name)
        return rested, at_once

    def _rest(self, name: str) -> None:
        """Until the idle model is saved, and its older snapshot has been deleted."""
        if name == BY_HAND:
            self.floor.save()
        else:
            wait_until(self._has_saved_ahead, "a save ahead")
        time.sleep(SETTLING)

    def _has_saved_ahead(self) -> bool:
        return "snapshot saved" in self.ours.log.rpartition(_ANSWERED)[2]


def _evaluated_in_full(reply: Timed, setting: Setting) -> bool:
    return reply.evaluated > setting.tokens // 2


def measure(setting: Setting, repeats: int) -> Iterator[Result]:
    first, second = setting.files
    rested = defaultdict(list)
    at_once = defaultdict(list)
    parts = defaultdict(list)
    work = defaultdict(list)
    memory = []
    misses = dict.fromkeys((BY_HAND, "swapper"), 0)
    with contextlib.ExitStack() as stack:
        run = Run(setting, stack)
        names = list(misses)
        for number in range(TURNS // 2 * repeats):
            for name in in_turn(names, number):
                turns = run.swap_twice(name)
                if number:  # in the first round nobody has a cache
                    for turn, samples in zip(turns, (rested, at_once), strict=True):
                        samples[name].append(turn.seconds)
                        work[name].append(turn.work)
                        misses[name] += _evaluated_in_full(turn.reply, setting)
                    for part, seconds in turns[1].parts.items():
                        parts[f"{name}, {part}"].append(seconds)
            memory.append(psutil.Process(run.ours.process.pid).memory_info().rss / MIB)
            if 2 * (number + 1) == TURNS:
                written = {"swapper": [_written(run.ours)]}
        cached = _cached(run, second, repeats)
        at_end = {"swapper": [_written_by_its_end(run.ours)]}
        run.ours.start()
        run.ours.http.timeout = contenders.LONGEST_REPLY
        replies = [run.ask("swapper", model).reply for model in setting.files]
        lost = sum(_evaluated_in_full(reply, setting) for reply in replies)
        size = min(path.stat().st_size for path in run.ours.snapshots()) >> 20
        with contenders.router_mode(setting.files, setting.flags) as router:
            router.chat(second)
            reply = timed(router, first, run.chats["swapper", first][:-1], max_tokens=2)
            at_once[ROUTER].append(reply.first_token)
    title = f"Caches of {size:,} MiB"
    floor = near_floor(BY_HAND, 1.05)
    yield Result(f"{title}: first token after a swap", "s", at_once, floor, headline=True)
    yield Result(f"{title}: the same, in parts", "s", parts)
    yield Result(f"{title}: first token when the old model has been idle", "s", rested, floor)
    yield unequal_work(title, work["swapper"], work[BY_HAND])
    for result in cached:
        yield replace(result, title=f"{title}: {result.title}")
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


def _cached(run: Run, model: str, repeats: int) -> list[Result]:
    """The last turn again, from the slot."""
    chat = run.chats["swapper", model][:-1]
    with bare_relay_to(run.floor.server) as relay:
        servers = {DIRECT: run.floor.server, BARE_RELAY: relay, "swapper": run.ours}
        title = "first token of a cached request"
        return list(first_tokens(title, servers, model, chat, 15 * repeats))


def can_run() -> bool:
    return sys.platform == "linux" and RAM.is_dir()


def full_size_swap(repeats: int) -> Iterator[Result]:
    if not can_run():
        print(LEFT_OUT)
        return
    yield from measure(on_a_cpu(), repeats)


def on_a_cpu() -> Setting:
    """The cache of a 32B model, with next to no weights, so that the cache's time shows most.

    For the same reason it has no flash attention, with which a short turn takes four times as long.
    """
    return Setting(contenders.wide_twins(), 4100, 256 << 10, "-fa off")
