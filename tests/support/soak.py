"""Real swapper and real llama-servers under seeded chaos. `make soak` runs this."""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from tests.support.disks import ram_taken, small_disk
from tests.support.reading import evaluated_ahead
from tests.support.servers import (
    FAULT,
    Bare,
    Swapper,
    assistant,
    fake,
    follows_steps,
    is_running,
    llama,
    llama_command,
    stream_events,
    streamed_text,
    system,
    user,
    wait_until,
)
from tests.support.texts import THINKS, prose, tool_loop

MODELS = {"a": "tiny-a", "b": "tiny-b", "c": "tiny-hybrid", "d": "tiny-a"}
PARKING = ("p", "q")  # stand-ins for vLLM
RUNNING_AT_ONCE, RAM_TIER = 2, 1 << 20
CONVERSATIONS, TURNS, TOKENS = 8, 3, 6
READERS_CONVERSATIONS = range(CONVERSATIONS, CONVERSATIONS + 4)
READING = 0.4, 1.0  # seconds, at least and at most
STALL_TIMEOUT = 4
HANG = 120  # seconds after which a request counts as hung
USERS = {"ann": [*MODELS, *PARKING], "bob": [*MODELS, *PARKING], "kids": ["a", "b", "p"]}
FAULTS = {"kill": 5, "freeze": 1, "reload": 3, "unload": 3, "fill the disk": 2, "pause": 1}


def chat_of(references, file, conversation, turn):
    """A reader's has tool loops and the model's true replies, so that it can be evaluated ahead."""
    messages = [system(prose(conversation % 2, 80))]
    for number in range(turn + 1):
        messages.append(user(prose(f"{conversation} {number}", 30)))
        reply = "Noted."
        if conversation in READERS_CONVERSATIONS:
            messages += tool_loop(number, 100)
            steps = references.get((file, conversation, number), ())
            reply = "".join(step["token"] for step in steps)
        messages.append(assistant(reply))
    return messages[:-1]


def key_of(name):
    return {"authorization": f"Bearer key-of-{name}"}


def references():
    found = {}
    for file in set(MODELS.values()):
        with contextlib.closing(Bare(llama_command(file, THINKS))) as server:
            server.ready()
            for key in itertools.product(range(READERS_CONVERSATIONS.stop), range(TURNS)):
                chat = chat_of(found, file, *key)
                found[file, *key] = server.steps("any", chat, TOKENS, cache_prompt=False)
    return found


class Soak:
    def __init__(self, folder, seed, requests, clients, faults_every):
        self.rng, self.seed = random.Random(seed), seed
        self.left, self.clients, self.faults_every = requests, clients, faults_every
        self.lull_every = max(300, requests // 20)
        self.one_lull = asyncio.Lock()  # no client begins a request while it is held
        self.open = 0  # requests
        self.counts, self.problems = Counter(), []
        self.harmed = []  # (model, when) for each kill and freeze
        self.samples = []  # swapper's resident memory
        self.expected = references()
        self.variants = dict.fromkeys(MODELS, 0)
        self.disk, self.ram, self.record = folder / "disk", folder / "ram", folder / "record"
        self.ram.mkdir()
        self.record.touch()
        self.pauses = []  # [from, until] for each
        prefix = small_disk(self.disk)
        self.swapper = Swapper(folder, self.config(), prefix=prefix, key="key-of-admin")
        self.process = psutil.Process(self.swapper.process.pid)
        self.seen_disk = Path(f"/proc/{self.process.pid}/root{self.disk}") if prefix else self.disk
        self.faults = {name: n for name, n in FAULTS.items() if prefix or "disk" not in name}

    def config(self):
        models = {
            name: llama(
                file, f"--alias {name} --seed {self.variants[name]} {THINKS}", vram="600MiB"
            )
            for name, file in MODELS.items()
        }
        for name in PARKING:
            flags = f"--alias {name} --parks vllm --enable-sleep-mode --record {self.record}"
            models[name] = fake(flags, vram="600MiB", park="vllm")
        models["a"]["preload"] = "idle"
        snapshots = {"dir": str(self.disk), "maxSize": "8MiB", "flushAfter": "20s"}
        snapshots |= {"memory": RAM_TIER, "memoryDir": str(self.ram)}
        limits = {"stallTimeout": STALL_TIMEOUT, "metricsMaxInMemory": 100}
        keys = [{"key": f"key-of-{n}", "name": n, "models": own} for n, own in USERS.items()]
        keys.append({"key": "key-of-reader", "name": "reader"})
        limits["apiKeys"] = [{"key": "key-of-admin", "name": "admin", "role": "admin"}, *keys]
        return {"models": models, "budget": "1300MiB", "snapshots": snapshots, **limits}

    async def client(self, http, number):
        rng = random.Random(f"{self.seed} {number}")
        name = [*USERS, "admin"][number % 4]
        while self.left > 0:
            async with self.one_lull:
                self.left -= 1
                if self.left > 0 and self.left % self.lull_every == 0:
                    await self.lull(http, rng)
            model = rng.choice(USERS.get(name, USERS["ann"]))
            key = rng.randrange(CONVERSATIONS), rng.randrange(TURNS)
            self.open += 1
            if await self.ask(http, rng, name, model, key) == "paused":
                self.left += 1
                await asyncio.sleep(0.5)
            self.open -= 1

    async def lull(self, http, rng):
        """One user has the machine, and reads between turns. The faults go on."""
        while self.open:
            await asyncio.sleep(0.05)
        self.counts["lulls"] += 1
        model = rng.choice(list(MODELS))
        conversation = rng.choice(READERS_CONVERSATIONS)
        for turn in range(TURNS):
            await self.ask(http, rng, "reader", model, (conversation, turn))
            await asyncio.sleep(rng.uniform(*READING))

    async def ask(self, http, rng, name, model, key):
        """Returns the outcome, which it has counted."""
        chat = chat_of(self.expected, MODELS.get(model), *key)
        body = self.swapper.body(model, chat, max_tokens=TOKENS, stream=rng.random() < 0.5)
        hangs_up, began = rng.random() < 0.03, time.monotonic()
        try:
            async with asyncio.timeout(rng.uniform(0, 2) if hangs_up else HANG):
                session = {"x-swapper-session": f"{name} {key[0]}"} if key[0] % 2 else {}
                headers = key_of(name) | session
                reply = await http.post("/v1/chat/completions", json=body, headers=headers)
            steps = self.expected[MODELS[model], *key] if model in MODELS else None
            outcome = self.judge(reply, body, steps)
        except TimeoutError:
            outcome = "hung up" if hangs_up else "hung"
        except (httpx.HTTPError, ValueError) as error:
            outcome = f"unreadable: {error!r}"
        if outcome == "failed" and not self.is_accounted_for(model, began):
            outcome = f"failed without a fault: {reply.text[-300:]}"
        if outcome == "paused" and not any(until > began for _, until in self.pauses):
            outcome = "refused outside a pause"
        self.counts[outcome.partition(":")[0]] += 1
        if outcome not in ("whole", "hung up", "failed", "paused"):
            self.problems.append(f"{model} {key}: {outcome}")
        return outcome

    @staticmethod
    def judge(reply, body, steps):
        is_stream = reply.status_code == 200 and body["stream"]
        events = stream_events(reply.text.splitlines()) if is_stream else [reply.json()]
        if events and "error" in events[-1]:
            if events[-1]["error"]["code"] == "paused":
                return "paused"
            is_ours = events[-1]["error"]["code"] in ("model_failed", "stream_stalled")
            return "failed" if is_ours else f"refused: {events[-1]}"
        text = streamed_text(events) if is_stream else events[0]["choices"][0]["message"]["content"]
        if len(text) != TOKENS or (is_stream and events[-1] != "[DONE]"):
            return f"short: {reply.text[-300:]}"
        is_right = follows_steps(text, steps) if steps else text == "x" * TOKENS
        return "whole" if is_right else f"wrong: {text!r} {reply.headers}"

    def is_accounted_for(self, model, began):
        return any(name == model and at > began - 2 * STALL_TIMEOUT for name, at in self.harmed)

    async def pry(self, http, name):
        """A user looks at all that it can, and tries to change what is others'."""
        rng, own = random.Random(f"{self.seed} {name}"), key_of(name)
        other = next(other for other in ("ann", "bob") if other != name)

        async def get(path, key=own):
            return (await http.get(path, headers=key)).raise_for_status().json()

        while True:
            await asyncio.sleep(2)
            status, everyones = await get("/api/status"), await get("/api/status", None)
            theirs = (await get(f"/api/sessions?key={other}", None))["sessions"]
            sessions = (await get("/api/sessions"))["sessions"]
            calls = [
                *status["queue"],
                *status["running"],
                *(await get("/api/requests"))["requests"],
            ]
            in_slots = {slot["session"] for model in status["models"] for slot in model["slots"]}
            seen = [call for call in calls if call["key"] != name]
            seen += [model for model in status["models"] if model["id"] not in USERS[name]]
            seen += [s for s in sessions if not (s["session"] or name).startswith(name)]
            seen += [s for s in theirs if s["id"] in in_slots | {own["id"] for own in sessions}]
            tries = [("GET", "/logs"), ("POST", "/api/models/unload"), ("POST", "/api/pause")]
            open_calls = [c for c in everyones["queue"] + everyones["running"] if c["key"] != name]
            tries += [("POST", f"/api/inflight/{call['id']}/cancel") for call in open_calls[-3:]]
            tries += [("DELETE", f"/api/sessions/{rng.choice(theirs)['id']}")] if theirs else []
            for method, path in tries:
                if (await http.request(method, path, headers=own)).status_code not in (403, 404):
                    seen.append(path)
            self.counts["a user's tries at what is others'"] += len(tries)
            self.problems += [f"{name} got at {thing}" for thing in seen]

    async def chaos(self, http):
        while True:
            await asyncio.sleep(self.rng.expovariate(1 / self.faults_every))
            fault = self.rng.choices(list(self.faults), list(self.faults.values()))[0]
            model = self.rng.choice(list(MODELS))
            if fault == "reload":
                self.variants[model] ^= 1
                self.swapper.write_config(self.config())
                self.process.send_signal(signal.SIGHUP)
            elif fault == "unload":
                (await http.post("/api/models/unload")).raise_for_status()
            elif fault == "pause":
                await self.pause(http)
            elif fault == "fill the disk":
                with contextlib.suppress(OSError):
                    (self.seen_disk / "filler").write_bytes(bytes(16 << 20))
                await asyncio.sleep(self.faults_every)
                (self.seen_disk / "filler").unlink()
            elif not self.harm(signal.SIGKILL if fault == "kill" else signal.SIGSTOP):
                continue
            self.counts[f"fault: {fault}"] += 1

    async def pause(self, http):
        self.pauses.append([time.monotonic(), math.inf])
        (await http.post("/api/pause")).raise_for_status()
        if any(map(is_running, self.swapper.model_processes())) or ram_taken(self.ram):
            self.problems.append("a pause left memory in use")
        (await http.post("/api/resume")).raise_for_status()
        self.pauses[-1][1] = time.monotonic()

    def running(self):
        """Stand-ins that sleep don't count. The record is read twice, as one may change over."""
        before = self.record.read_text()
        alive = [process.pid for process in self.swapper.model_processes() if is_running(process)]
        after = self.record.read_text()
        asleep = {
            pid
            for text in (before, after)
            for pid, state in {
                p: s for s, p in re.findall(r"^(sleep|wake) (\d+)", text, re.M)
            }.items()
            if state == "sleep"
        }
        return sum(str(pid) not in asleep for pid in alive)

    def harm(self, number):
        with contextlib.suppress(IndexError, ValueError, psutil.Error):
            child = self.rng.choice(self.swapper.model_processes())
            argv = child.cmdline()
            name = argv[argv.index("--alias") + 1]
            if number == signal.SIGSTOP and (
                name in PARKING or self.swapper.states()[name] == "starting"
            ):
                return False  # a frozen load looks like a slow one, for all of healthCheckTimeout
            self.harmed.append((name, time.monotonic()))
            child.send_signal(number)
            return True
        return False

    async def watch(self):
        while True:
            if self.running() > RUNNING_AT_ONCE:
                self.problems.append("the budget was exceeded")
            if (size := ram_taken(self.ram)) > RAM_TIER:
                self.problems.append(f"the RAM tier took {size}")
            if any(FAULT.search(line or "") for line in self.swapper.lines[-200:]):
                self.left = 0
            self.samples.append(self.process.memory_info().rss)
            await asyncio.sleep(0.1)

    async def load(self):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        options = {
            "base_url": self.swapper.url,
            "limits": limits,
            "timeout": None,
            "headers": key_of("admin"),
            "trust_env": False,
        }
        async with httpx.AsyncClient(**options) as http, asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(self.chaos(http)), tasks.create_task(self.watch())]
            background += [tasks.create_task(self.pry(http, name)) for name in USERS]
            await asyncio.gather(*(self.client(http, number) for number in range(self.clients)))
            for task in background:
                task.cancel()

    def idle_descriptors(self):
        """With every model stopped, and the connection that asked for that closed.

        Each command's snapshot folder keeps one, as its lock, and so does the one in RAM.
        """
        self.swapper.http.post("/api/pause").raise_for_status()
        self.swapper.http.post("/api/resume").raise_for_status()
        wait_until(lambda: len(self.process.net_connections()) == 1, "connections to be closed")
        return self.process.num_fds() - len(list(self.seen_disk.glob("snapshots/*")))

    def run(self):
        self.swapper.chat("a")
        descriptors, began = self.idle_descriptors(), time.monotonic()
        asyncio.run(self.load())
        seconds = time.monotonic() - began
        (self.seen_disk / "filler").unlink(missing_ok=True)
        wait_until(lambda: self.idle_descriptors() <= descriptors, "descriptors to be closed")
        wait_until(lambda: not self.unfinished_files(), "unfinished files to go")
        status, children = self.swapper.status(), self.swapper.descendants()
        if len(children) != 1 or status["queue"] or status["running"]:  # the one is the watchdog
            self.problems.append(f"something is left: {children} {status}")
        if self.swapper.stop() != 0 or any(map(is_running, children)):
            self.problems.append("it did not stop cleanly")
        if list(self.ram.iterdir()) or "violation" in self.record.read_text():
            self.problems.append("RAM is not empty, or a stand-in was parked or asked wrongly")
        if fault := FAULT.search(self.swapper.log):
            self.problems.append(self.swapper.log[fault.start() :][:20000])
        quarter = len(self.samples) // 4
        return {
            "seconds": round(seconds),
            "loads": status["totals"]["loads"],
            "wakes": self.record.read_text().count("wake"),
            "turns evaluated ahead": len(evaluated_ahead(self.swapper)),
            "of those, used": self.swapper.log.count("that were evaluated ahead"),
            "MiB written to the disk": status["snapshots"]["bytes_written"] >> 20,
            **dict(sorted(self.counts.items())),
            "MiB by quarter": [max(self.samples[n * quarter :][:quarter]) >> 20 for n in range(4)],
            "problems": self.problems[:20],
        }

    def unfinished_files(self):
        names = set(self.seen_disk.glob("snapshots/*/*"))
        return [
            p
            for p in names
            if not {p.with_suffix(".kv"), p.with_suffix(".json")} <= names or p.suffix == ".part"
        ]


def soak(folder, seed, requests, clients, faults_every):
    run = Soak(folder, seed, requests, clients, faults_every)
    try:
        return run.run()
    finally:
        run.swapper.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--faults-every", type=float, default=2, help="seconds, on average")
    with tempfile.TemporaryDirectory() as temporary:
        report = soak(Path(temporary), **vars(parser.parse_args()))
    print(json.dumps(report, indent=2))
    memory = report["MiB by quarter"]
    sys.exit(bool(report["problems"]) or memory[-1] > memory[1] * 1.1)
