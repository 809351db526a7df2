"""The command that has been started for a model: its output, its load, its exit and its stop."""

from dataclasses import replace
from functools import partial

import anyio
from anyio.to_thread import run_sync

from swapper.engines import failures
from swapper.engines.base import Engine, Start
from swapper.engines.parking import parking_for
from swapper.engines.readiness import Readiness
from swapper.runtime.models.downloads import Download
from swapper.runtime.services import Services
from swapper.system.machine import Process
from swapper.system.ports import is_listening_in
from swapper.system.process import family_of
from swapper.telemetry.log import Tail

SHORT_GRACE = 0.2  # llama-server ignores SIGTERM while it works for a client that has left
SLOW_STOP = 120  # seconds for a server that no signal reaches; it holds its memory meanwhile
SHORTEST_SECRET = 16  # a shorter key of the command's own could be an ordinary word
LAST_OUTPUT = 12000  # characters; a debugger can print thousands after the line of an abort


class CannotStart(Exception):
    """Its text completes the words "could not start:"."""


class Child:
    def __init__(self, engine: Engine, start: Start, process: Process, services: Services) -> None:
        self._engine = engine
        self._start = start
        self._process = process
        self._services = services
        self._output = Tail()
        self._output_ended = anyio.Event()
        self._readiness: Readiness | None = Readiness(
            services.machine, start
        )  # until it has loaded
        self.pid = process.pid
        self.download = Download(services.clock)
        self.exit_code: int | None = None  # if it has ended by itself

    @classmethod
    async def spawn(cls, engine: Engine, start: Start, services: Services) -> "Child":
        """Raises CannotStart."""
        model = engine.model
        command = start.launch.command
        port = start.launch.own_port
        if port and not model.port and services.machine.is_listening(port):
            raise CannotStart(failures.port_taken(port))
        if parking := parking_for(model):
            command = replace(command, env={**parking.variables, **command.env})
        await services.caches.give_way()
        meter = await services.accountant.open(model)
        try:
            process = await services.machine.spawn(command)
        except OSError as error:
            cause = failures.unusable_program(command.argv[0], error, engine.how_to_install())
            raise CannotStart(cause) from None
        meter.pid = process.pid
        return cls(engine, start, process, services)

    async def read_output(self, log: Tail) -> None:
        """Until it ends. `log` is the model's, which outlasts this process."""
        async for printed in self._process.output():
            lines = self._without_secrets(printed)
            self._output.add(lines)
            log.add(lines)
            if self._readiness and self._start.hear(lines):
                self._readiness.look_now()
            self._services.events.publish("output", model=self._engine.model.id, text=lines)
        self._output_ended.set()

    def _without_secrets(self, lines: str) -> str:
        lines = self._services.config.redact(self._start.without_requests(lines))
        key = self._start.launch.key
        if key and len(key) >= SHORTEST_SECRET:
            return lines.replace(key, "[secret]")
        return lines

    async def wait_until_ready(self, loading: anyio.CancelScope, patience: float) -> str:
        """Returns its server's address. Any progress extends `loading` by the patience."""
        assert self._readiness

        def extend() -> None:
            loading.deadline = anyio.current_time() + patience

        downloads = partial(self._start.downloads, self.pid)
        async with self.download.following(downloads, extend):
            return await self._readiness.wait(self._start.launch, extend)

    def note_load(self) -> None:
        self._readiness = None

    async def wait_for_exit(self) -> int:
        self.exit_code = await self._process.wait()
        with anyio.move_on_after(0.2):  # a grandchild may keep the pipe open
            await self._output_ended.wait()
        return self.exit_code

    def explain(self) -> str:
        """The likeliest cause of its failure, in words. Once it has loaded, its last ones count."""
        output = self._output.text()
        return self._engine.explain(output if self._readiness else output[-LAST_OUTPUT:])

    def diagnose(self) -> failures.Cause | None:
        """Why its load has failed. Ask once its processes have ended."""
        cause = self._start.diagnose(self._output.text(), self.exit_code)
        # An old build that finds its port taken may exit before it has written that.
        if cause is None and self.exit_code and self.has_listener():
            return failures.PortTaken()
        return cause

    async def stop(self, *, is_stuck: bool) -> None:
        """Return once its server has ended, which may live outside the command's processes."""
        grace = SHORT_GRACE if is_stuck and not self._engine.model.cmd_stop else None
        if self._engine.runs_here or not await run_sync(self._is_elsewhere):
            await self._process.stop(grace)
        else:
            await self._stop_elsewhere(grace)
        with anyio.move_on_after(0.05):
            await self._output_ended.wait()

    def _is_elsewhere(self) -> bool:
        if self._engine.may_be_in_container():
            return True
        if self.exit_code and self._readiness and not self._engine.model.cmd_stop:
            return False  # its load has failed, so whoever listens there is another program
        port = self._start.launch.own_port
        return bool(port and self.has_listener() and not is_listening_in(family_of(self.pid), port))

    def has_listener(self) -> bool:
        """Whether something listens where its server should, if that is on this machine."""
        port = self._start.launch.own_port
        return bool(port and self._services.machine.is_listening(port))

    async def _stop_elsewhere(self, grace: float | None) -> None:
        """Killing a container's client or a `cmdStop` would only hide that it is still there."""
        model = self._engine.model
        port = self._start.launch.own_port
        await self._process.stop(grace, patience=SLOW_STOP if model.cmd_stop else 0)
        with anyio.move_on_after(SLOW_STOP if model.cmd_stop else model.unload_timeout) as waiting:
            while await run_sync(self.has_listener):
                await anyio.sleep(0.05)
        if waiting.cancelled_caught:
            what = f'"{model.id}" has been stopped, but its port {port} is still open'
            self._services.events.warn(f"{what}. Give it a cmdStop that ends its server.")

    async def close(self) -> None:
        await self._process.close()
