"""Seeded clients and faults around a whole swapper. `make simulate` runs this."""

import argparse
import asyncio
import contextlib
import itertools
import random
import signal
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import anyio

from swapper.config.units import MIB
from tests.simulation import virtual_time
from tests.simulation.in_process import isolated, serving, write_config
from tests.simulation.llama import Speeds
from tests.simulation.machine import FakeMachine
from tests.simulation.promises import Broken, Conversation, Limits, Promises, Request
from tests.support.builds import NEW
from tests.support.servers import MODELS
from tests.support.texts import THINKS, tool_loop

# Two of the middle ones fit together, and the large one leaves no room even for a snapshot.
SIZES = {"a": 60 * MIB, "b": 60 * MIB, "small": 30 * MIB, "large": 130 * MIB}
SLOTS = {"a": 2, "b": 1, "small": 3, "large": 1}
POPULARITY = {"a": 4, "b": 3, "small": 3, "large": 1}
LIMITS = Limits(SIZES, ttls={"small": 1}, budget=130 * MIB, disk=16 * MIB)
# Here the memory has room for all, and two pools forbid some of the combinations.
POOLED = replace(
    LIMITS,
    budget=400 * MIB,
    pools={"left": 10, "right": 4},
    capacities={"a": {"left": 5}, "b": {"left": 5, "right": 3}, "small": {"left": 2, "right": 2}}
    | {"large": {"left": 8}},
)
WEIGHTS = ("tiny-a", "tiny-b")
USERS = ("ann", "bob", "kids")
CLIENTS = 12
THINKING = ("a", "large")
HABIT = ("a", "large")  # of a user who has the machine alone
SHOWN_STEPS = 40
STARVED = 1800  # seconds after which a request has waited for ever
FAULT_INTERVAL = 20  # seconds, on average
FAULTS = {
    "crash": 4,
    "freeze": 1,
    "reload": 4,
    "unload": 2,
    "pause": 1,
    "damage": 1,
    "lull": 1,
    "restart": 1,
}


def command(name, weights, flags=""):
    """swapper reads the real program's `--help` and the real file's header."""
    size = f"-np {SLOTS[name]} -c {SLOTS[name] * 2048} {THINKS * (name in THINKING)}"
    return f"{NEW} --port ${{PORT}} -m {MODELS}/{weights}.gguf --alias {name} {size} {flags}"


def dealt(counts, rng):
    """Endless shuffled rounds, so that even a short run has every kind."""
    deck = list(Counter(counts).elements())
    while True:
        yield from rng.sample(deck, len(deck))


class World:
    def __init__(self, folder, seed, requests, faults, fault_interval, is_calm, limits):
        self.log = []
        self._limits = limits
        self._is_calm = is_calm
        self._folder = folder
        self._seed = seed
        self._arguments = f"--seed {seed} --requests {requests}" + " --calm" * is_calm
        self._arguments += " --pools" * bool(limits.pools)
        self._rng = random.Random(f"{seed} faults")
        self._faults = dealt(faults, random.Random(f"{seed} deck"))
        self._fault_interval = fault_interval
        self._numbers = iter(range(requests))
        self._weights = dict(zip(SIZES, itertools.cycle(WEIGHTS), strict=False))
        self._reloaded_weights = dict(self._weights)  # they differ only during a reload
        self._temperatures = dict.fromkeys(SIZES, 0)
        self._config_file = folder / "swapper.yaml"
        self._swapper = None
        clock = virtual_time.VirtualClock()
        self.promises = Promises(clock, limits, folder / "ram")
        self._machine = FakeMachine(self._speeds, self.promises)

    def run(self):
        """Raises Broken."""
        (self._folder / "ram").mkdir()
        self._write_config()
        with isolated(self._folder):
            virtual_time.run(self._live, self._seed)
        if broken := self.promises.broken:
            broken.add_note("\n".join(["Its last steps:", *self.promises.trace[-SHOWN_STEPS:]]))
            broken.add_note("".join(["swapper's log:\n", *self.log[-15:]]))
            broken.add_note(f'Replay it with: make simulate ARGS="{self._arguments}"')
            broken.trace = self.promises.trace
            raise broken

    def _speeds(self, _command):
        load = self._rng.uniform(0.3, 1.5)
        return Speeds(load, prompt_token=0.002, reply_token=0.1, file=0.003, exit=load / 10)

    def _write_config(self):
        models = {}
        for name, size in SIZES.items():
            flags = f"--temp {self._temperatures[name]}"
            models[name] = {
                "cmd": command(name, self._weights[name], flags),
                "vram": {"host": f"{size}B"},
            }
        for name, ttl in LIMITS.ttls.items():
            models[name]["ttl"] = ttl
        snapshots = {"dir": str(self._folder / "disk"), "memoryDir": str(self._folder / "ram")}
        snapshots |= {"memory": "2MiB", "flushAfter": "20s", "maxSize": f"{self._limits.disk}B"}
        keys = [{"key": f"key-of-{name}", "name": name} for name in USERS]
        keys.append({"key": "key-of-admin", "role": "admin"})
        budget = {"host": f"{self._limits.budget}B"}
        config = {"models": models, "budget": budget, "snapshots": snapshots}
        config["routing"] = {"scheduler": {"settings": {"fifo": {"priority": {"b": 1}}}}}
        if pools := self._limits.pools:
            config["routing"]["router"] = {
                "use": "capacity",
                "settings": {"capacity": {"pools": pools}},
            }
            for name, amounts in self._limits.capacities.items():
                models[name] |= {"capacities": amounts, "evict_cost": SLOTS[name] - 1}
        write_config(self._config_file, config | {"apiKeys": keys})

    async def _live(self):
        self._is_up = asyncio.Event()
        self._is_over = asyncio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_serving)
            async with anyio.create_task_group() as clients:
                if self._is_calm:
                    clients.start_soon(self._reader)
                for number in range(0 if self._is_calm else CLIENTS):
                    clients.start_soon(self._client, number)
            self._is_over.set()

    # The clients

    async def _client(self, number):
        rng = random.Random(f"{self._seed} client {number}")
        user = USERS[number % len(USERS)]
        conversations = []
        for request_number in self._numbers:
            await asyncio.sleep(rng.expovariate(1))
            await self._is_up.wait()
            if self.promises.broken:
                return
            conversations = [c for c in conversations if len(c.messages) < 14]
            if len(conversations) < 2:
                (model,) = rng.choices(list(POPULARITY), list(POPULARITY.values()))
                system = {"role": "system", "content": f"You are assistant {rng.randrange(2)}." * 3}
                conversations.append(Conversation(user, model, [system]))
            await self._take_turn(rng.choice(conversations), request_number, rng)

    async def _reader(self):
        """One user, who mostly asks two models in turn and then reads."""
        rng = random.Random(f"{self._seed} reader")
        conversations = {}
        for number, usual in zip(self._numbers, itertools.cycle(HABIT), strict=False):
            await self._is_up.wait()
            if self.promises.broken:
                return
            model = usual if rng.random() < 0.93 else rng.choice(list(SIZES))
            if model not in conversations or len(conversations[model].messages) > 20:
                system = {"role": "system", "content": f"You are assistant {number}." * 3}
                conversations[model] = Conversation(USERS[0], model, [system])
            await self._take_turn(conversations[model], number, rng)
            await asyncio.sleep(rng.uniform(1.9, 6) if usual == HABIT[-1] else rng.uniform(0, 1))

    async def _take_turn(self, conversation, number, rng):
        asked = [{"role": "user", "content": rng.randbytes(rng.randrange(10, 40)).hex()}]
        if conversation.model in THINKING and rng.random() < 0.5:
            asked += tool_loop(number, 60)
        body = {
            "model": conversation.model,
            "messages": [*conversation.messages, *asked],
            "max_tokens": rng.randrange(1, 8),
            "stream": rng.random() < 0.5,
            "user": conversation.user,
            "label": number,
        }
        now = self._machine.clock.now()
        patience = rng.uniform(0, 3) if rng.random() < 0.06 else None
        leaves_at = None if patience is None else now + patience
        weights = {self._weights[conversation.model], self._reloaded_weights[conversation.model]}
        request = Request(number, conversation, body, now, leaves_at, weights)
        self.promises.asked(request)
        key = f"key-of-{conversation.user}"
        with anyio.move_on_after(STARVED) as waiting:
            path = "/v1/chat/completions"
            reply = await self._swapper.call("POST", path, body, key=key, leaves_after=patience)
        self.promises.expect(not waiting.cancel_called, "Nobody starves", f"{number} hangs")
        if waiting.cancel_called:
            return
        if text := self.promises.ended(request, reply):
            conversation.messages += [*asked, {"role": "assistant", "content": text}]
        elif reply.status == 503:
            await asyncio.sleep(5)

    # The faults

    async def _keep_serving(self):
        """Each round is one run of swapper, from its start to its shutdown."""
        while not self._is_over.is_set():
            with contextlib.ExitStack() as shutdown:
                async with serving(self._config_file, self._machine, self.log) as swapper:
                    self._swapper = swapper
                    self.promises.runtime = swapper.runtime
                    swapper.runtime.events.listen(self.promises.hear)
                    self._is_up.set()
                    await self._cause_faults()
                    self._is_up.clear()
                    self.promises.upset("shutdown")
                    shutdown.enter_context(self.promises.refusing("shutting_down"))
            self.promises.runtime = None
            self.promises.expect_nothing_left("after a shutdown")

    async def _cause_faults(self):
        """Until it is time for a restart."""
        while True:
            with anyio.move_on_after(self._rng.expovariate(1 / self._fault_interval)):
                await self._is_over.wait()
                return
            self.promises.check_disk(self._folder / "disk")
            fault = next(self._faults)
            if fault == "restart":
                return
            await getattr(self, f"_{fault}")()

    async def _crash(self):
        if processes := self._machine.processes():
            process = self._rng.choice(processes)
            self.promises.harm("crash", process.server.name)
            process.exit(-self._rng.choice([signal.SIGKILL, signal.SIGSEGV]))

    async def _freeze(self):
        if loaded := [p.server for p in self._machine.processes() if p.server.is_loaded]:
            server = self._rng.choice(loaded)
            self.promises.harm("freeze", server.name)
            server.is_frozen = True

    async def _reload(self):
        """Other weights make a model's snapshots useless, and another temperature must not."""
        model = self._rng.choice(list(SIZES))
        if self._rng.random() < 0.3:
            self._weights[model] = next(w for w in WEIGHTS if w != self._weights[model])
            self.promises.change_weights(model, self._weights[model])
        else:
            self._temperatures[model] ^= 1
        self._write_config()
        self.promises.upset(f"reload {model}")
        await self._swapper.reloader.reload()
        self._reloaded_weights = dict(self._weights)

    async def _lull(self):
        """Nobody asks for long enough that models expire and snapshots go to the disk."""
        self._is_up.clear()
        await asyncio.sleep(40)
        self.promises.step("a lull ends")
        self._is_up.set()

    async def _unload(self):
        self.promises.upset("unload")
        await self._command("/api/models/unload")

    async def _pause(self):
        async with self._paused():
            self.promises.expect_nothing_left("in a pause")

    async def _damage(self):
        """A file keeps its size, and the server would accept it."""
        async with self._paused():
            self.promises.upset("damage")
            for file in (self._folder / "disk").rglob("*.kv"):
                file.write_bytes(file.read_bytes().replace(b"tiny", b"junk"))
            for model in SIZES:
                self.promises.lose_caches(model)

    @contextlib.asynccontextmanager
    async def _paused(self):
        self.promises.upset("pause")
        with self.promises.refusing("paused"):
            await self._command("/api/pause")
            yield
            await self._command("/api/resume")

    async def _command(self, path):
        reply = await self._swapper.call("POST", path, {}, key="key-of-admin")
        self.promises.expect(reply.status == 200, "A command works", f"{path} gave {reply.body}")


def simulate(
    seed, requests, faults=FAULTS, fault_interval=FAULT_INTERVAL, *, is_calm=False, limits=LIMITS
):
    """Returns the promises, with their trace and their counts. Raises Broken."""
    with tempfile.TemporaryDirectory(prefix="swapper-simulation-", dir="/dev/shm") as folder:
        world = World(Path(folder), seed, requests, faults, fault_interval, is_calm, limits)
        world.run()
    return world.promises


def main(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=1, help="how many to run, from that one on")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--calm", action="store_true", help="one user, who reads between turns")
    parser.add_argument("--pools", action="store_true", help="with the capacity router")
    parser.add_argument("--trace", action="store_true", help="print every step")
    args = parser.parse_args(words)
    limits = POOLED if args.pools else LIMITS

    def show(trace):
        if args.trace:
            sys.stdout.writelines(f"{step}\n" for step in trace)

    for seed in range(args.seed, args.seed + args.seeds):
        try:
            promises = simulate(seed, args.requests, is_calm=args.calm, limits=limits)
        except Broken as broken:
            show(broken.trace)
            raise
        show(promises.trace)
        print(f"seed {seed}: {dict(sorted(promises.counts.items()))}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
