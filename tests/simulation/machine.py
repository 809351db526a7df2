"""A machine whose processes are stand-ins for llama-server, and whose clock is simulated."""

import asyncio
import itertools
import signal

import httpx

from swapper.system.machine import Machine
from tests.simulation.llama import StandIn, Watcher
from tests.simulation.virtual_time import VirtualClock

FIRST_PID = 1 << 23  # above any that a kernel gives


class MachineWatcher(Watcher):
    def spawned(self, process):
        """It holds its memory from now on."""

    def signalled(self, process):
        """swapper has asked it to end, or has killed it."""

    def exited(self, process):
        """Its memory is free."""


class FakeProcess:
    def __init__(self, pid, command, speeds, watcher):
        self.pid = pid
        self.exit_code = None
        self.server = StandIn(command.argv, command.env, speeds, watcher)
        self._grace = command.grace
        self._speeds = speeds
        self._watcher = watcher
        self._exited = asyncio.Event()
        self._lines = asyncio.Queue()
        self._loading = asyncio.create_task(self._load())

    async def _load(self):
        await self.server.load()
        self._lines.put_nowait("srv  server_run_i: model loaded\n")
        address = f"http://127.0.0.1:{self.server.port}"
        self._lines.put_nowait(f"srv  server_on_li: listening on {address}\n")

    def exit(self, code):
        if self.exit_code is None:
            self.exit_code = code
            self._loading.cancel()
            self.server.die()
            self._lines.put_nowait(None)
            self._exited.set()
            self._watcher.exited(self)

    async def wait(self):
        await self._exited.wait()
        return self.exit_code

    async def output(self):
        while line := await self._lines.get():
            yield line

    async def discard_output(self):
        await self.wait()

    async def stop(self, grace=None, *, patience=0):
        if self.exit_code is not None:
            return
        self._watcher.signalled(self)
        if self.server.is_frozen:
            await asyncio.sleep(self._grace if grace is None else grace)
            self.exit(-signal.SIGKILL)
        else:
            await asyncio.sleep(self._speeds.exit)
            self.exit(0)

    async def close(self):
        if self.exit_code is None:
            self._watcher.signalled(self)
            self.exit(-signal.SIGKILL)


class FakeMachine(Machine):
    def __init__(self, speeds_of, watcher):
        """`speeds_of` gives the speeds of a command's process."""
        self.clock = VirtualClock()
        self._speeds_of = speeds_of
        self._watcher = watcher
        self._pids = itertools.count(FIRST_PID)
        self._processes = []

    def processes(self):
        self._processes = [process for process in self._processes if process.exit_code is None]
        return self._processes

    async def spawn(self, command):
        process = FakeProcess(next(self._pids), command, self._speeds_of(command), self._watcher)
        self._processes.append(process)
        self._watcher.spawned(process)
        return process

    def remove_at_exit(self, folder):
        """Only a swapper that is killed needs that, and a simulated one never is."""

    def keep_guard(self):
        """There is no watchdog to mend."""

    def is_listening(self, port):
        return self._server_at(port) is not None

    def choose_port(self, preferred, taken, reserved):
        others = (port for port in itertools.count(preferred) if port not in reserved)
        ports = (port for port in itertools.chain([preferred], others) if port not in taken)
        return next(port for port in ports if not self.is_listening(port))

    async def send(self, request):
        server = self._server_at(request.url.port)
        if server is None:
            await asyncio.sleep(0)
            raise httpx.ConnectError("refused")
        return await server.send(request)

    def _server_at(self, port):
        return next((p.server for p in self.processes() if p.server.port == port), None)
