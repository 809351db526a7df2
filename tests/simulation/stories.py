"""A swapper in the test's own process, with people who chat and read, on a simulated clock."""

import asyncio
from dataclasses import dataclass, field

from tests.simulation import virtual_time
from tests.simulation.in_process import isolated, serving, write_config
from tests.simulation.llama import Speeds
from tests.simulation.machine import FakeMachine, MachineWatcher
from tests.support.builds import NEW
from tests.support.servers import MODELS, assistant, system, user
from tests.support.texts import THINKS, prose, tool_loop

SPEEDS = Speeds(load=5, prompt_token=0.01, reply_token=0.05, file=0.02, exit=0.1)
KEYS = [{"key": name, "role": "admin"} for name in ("ann", "bob")]


def model(name, slots=1, **keys):
    size = f"-np {slots} -c {slots * 8192}"
    command = f"{NEW} --port ${{PORT}} -m {MODELS}/tiny-a.gguf --alias {name} {size} {THINKS}"
    return {"cmd": command, **keys}


class Home:
    def __init__(self, swapper, machine, log):
        self.swapper = swapper
        self.machine = machine
        self.log = log
        self.ahead = []  # the events of work ahead
        swapper.runtime.events.listen(self._hear)

    def _hear(self, event):
        if event.kind == "ahead":
            self.ahead.append(event.data)

    def done_ahead(self, action):
        return [event for event in self.ahead if event["action"] == action]

    @property
    def status(self):
        return self.swapper.runtime.status()

    @property
    def loaded(self):
        return [process.server.name for process in self.machine.processes()]

    def chat(self, name="a", key="ann", seed=0):
        return Chat(self, name, key, [system(prose(seed, 300))])

    async def command(self, path, body=None, method="POST"):
        reply = await self.swapper.call(method, path, body or {}, key="ann")
        assert reply.status == 200, reply.body


@dataclass
class Answer:
    evaluated: int
    waited: float  # seconds, without its own prompt and reply


@dataclass
class Chat:
    home: Home
    model: str
    key: str
    messages: list = field(default_factory=list)

    async def ask(self, question="And then?", *, reads=0):
        """`reads` is the length of a file that a tool gives before the answer."""
        self.messages.append(user(question))
        if reads:
            self.messages += tool_loop(len(self.messages), reads)
        return await self.send()

    async def regenerate(self):
        del self.messages[-1]
        return await self.send()

    async def send(self):
        clock = self.home.machine.clock
        began = clock.now()
        body = {"model": self.model, "messages": self.messages, "max_tokens": 40}
        reply = await self.home.swapper.call("POST", "/v1/chat/completions", body, key=self.key)
        assert reply.status == 200, reply.body
        self.messages.append(assistant(reply.text()))
        timings = reply.timings()
        own = (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
        return Answer(timings["prompt_n"], clock.now() - began - own)


def tell(folder, story, models, *, snapshots=None, speeds=SPEEDS, **config):
    """Run an async function with a home, and return what it does."""
    (folder / "ram").mkdir(parents=True)
    if snapshots is not False:
        snapshots = {
            "dir": str(folder / "disk"),
            "memoryDir": str(folder / "ram"),
            **(snapshots or {}),
        }
    config = {"models": models, "snapshots": snapshots, "apiKeys": KEYS, **config}
    write_config(folder / "swapper.yaml", config)
    results = []

    async def main():
        machine = FakeMachine(lambda _: speeds, MachineWatcher())
        log = []
        async with serving(folder / "swapper.yaml", machine, log) as swapper:
            home = Home(swapper, machine, log)
            results.append(await story(home))
            assert home.status.totals.faults == 0, "".join(log)

    with isolated(folder):
        virtual_time.run(main)
    return results[0]


read = asyncio.sleep
