"""One process of a model: started, probed, served, saved and stopped."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import httpx
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from swapper.backends import failures, identity, launch
from swapper.backends.flags import Flags
from swapper.backends.llama import LlamaError, LlamaServer
from swapper.backends.probe import Profile, probe
from swapper.backends.process import Child, Watchdog, is_held_by_stranger
from swapper.config.types import Config, Model
from swapper.memory.accountant import Accountant
from swapper.runtime.events import Events
from swapper.runtime.history import History, Tail
from swapper.runtime.keeper import Keeper
from swapper.runtime.readiness import Readiness, health
from swapper.runtime.slots import SlotPool
from swapper.scheduling import messages
from swapper.sessions.store import Store

SHORT_GRACE = 0.2  # llama-server ignores SIGTERM while it works for a client that has left
MEASURING_INTERVAL = 1.0
HEALTH_PATIENCE = 30


@dataclass
class Services:
    config: Config
    events: Events
    store: Store
    accountant: Accountant
    watchdog: Watchdog
    dispatch: Callable[[messages.Event], None]


class _Failure(Exception):
    pass


class Instance:
    def __init__(self, model: Model, port: int, history: History, services: Services) -> None:
        self.model, self.port, self.history, self.services = model, port, history, services
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        self.server = LlamaServer("", None)
        self.profile: Profile | None = None
        self.pool: SlotPool | None = None
        self.leases = 0
        self.exit_code: int | None = None  # if it ended by itself
        self.failure: str | None = None
        self.child: Child | None = None
        self.failed = anyio.Event()  # set once `failure` says why
        self.gone = anyio.Event()
        self._health_path: str | None = None
        self.output = Tail()
        self._used = anyio.Event()
        self._load_seconds = 0.0
        self._hangs = False
        self._counted: dict[str, int] | None = None
        self._output_ended = anyio.Event()
        self._readiness = Readiness()
        self._stop_asked = anyio.Event()
        self._life = anyio.CancelScope()

    def ask_to_stop(self) -> None:
        self._stop_asked.set()
        if self.ready_at is None:
            self._life.cancel()

    def update(self, model: Model) -> None:
        """Take on settings that need no restart."""
        self.model = model
        if self.pool:
            self.pool.model = model
            self.pool.retag()

    def count_lease(self, change: int) -> None:
        self.leases += change
        self._used.set()

    async def has_failed(self) -> bool:
        """After a broken connection: whether the server itself is at fault."""
        path = self._health_path
        if path and not self.failure and await health(self.server.url + path, timeout=2) == 200:
            return False
        with anyio.move_on_after(1):  # its sockets close a moment before its exit is reported
            await self.failed.wait()
        return self.failed.is_set()

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as background:
                with self._life:
                    await self._live(background)
                await self._end()
                background.cancel_scope.cancel()
        except Exception:  # a fault of swapper's own costs one process, and not the service
            self.services.events.warn(traceback.format_exc())
            self._fail("was stopped by an error in swapper. See its log.")
        finally:
            if self.child:
                await self.child.close()
        await self.services.accountant.close(self.model.id)

    async def _live(self, background: TaskGroup) -> None:
        async with anyio.create_task_group() as tasks:
            try:
                await self._start(background, tasks)
            except LlamaError as error:
                with anyio.move_on_after(1):  # its exit, if that is the cause, says more
                    await self.failed.wait()
                self._fail(f"could not start: {error}")
                return
            except _Failure as failure:
                self._fail(f"could not start: {failure}")
                return
            loaded_at = time.monotonic()
            self._load_seconds = loaded_at - self.started_at
            if self.services.accountant.must_measure_first(self.model):
                await self._measure()
            self.ready_at = loaded_at
            self.history.loads += 1
            self.history.previous_sizing = None
            self.services.dispatch(messages.Started(self.model.id))
            tasks.start_soon(self._keep_measuring)
            tasks.start_soon(self._keep_checking_health)
            await self._stop_asked.wait()
            async with anyio.create_task_group() as last_things:
                last_things.start_soon(partial(self._measure, quickly=True))
                if self.pool:
                    await self.pool.save_all()
            tasks.cancel_scope.cancel()

    async def _start(self, background: TaskGroup, tasks: TaskGroup) -> None:
        model, config = self.model, self.services.config
        if not model.cmd:
            raise _Failure("it has no `cmd` in the config. Add one.")
        folder, obstacle = await self._snapshot_folder()
        plan = launch.plan_launch(
            model,
            self.port,
            folder,
            snapshots=not obstacle,
            saved_before=self.history.payoff.saves > 0,
            several_keys=len(config.api_keys) > 1,
        )
        files_before, command, key = await run_sync(self._inspect)
        port = launch.own_port(model, plan)
        if port and not model.port and launch.is_listening(port):
            raise _Failure(
                f"another program is listening on its port {port}. Stop that, or use ${{PORT}}."
            )
        meter = await self.services.accountant.open(model)
        try:
            self.child = await Child.spawn(plan.command, self.services.watchdog)
            meter.pid = self.child.pid
        except OSError as error:
            raise _Failure(failures.unusable_program(plan.command.argv, error)) from None
        background.start_soon(self._read_output, self.child)
        tasks.start_soon(self._notice_exit, self.child)

        with anyio.move_on_after(config.health_check_timeout) as loading:
            url = await self._readiness.wait(plan.url, plan.health_path)
            # Looking the port up means reading the kernel's whole table of sockets.
            in_doubt = command.runs_llama_here and not self._readiness.has_bound
            if (
                port
                and plan.health_path
                and in_doubt
                and await run_sync(is_held_by_stranger, self.child.pid, port)
            ):
                raise _Failure(f"another program took its port {port}. Try again.")
            patience = max(config.stall_timeout, HEALTH_PATIENCE) if config.stall_timeout else None
            self.server = LlamaServer(url, key, patience, self._give_up)
            self._health_path = plan.health_path
            slot_dir = None if obstacle else folder
            if plan.health_path:  # else it may not even be listening yet
                self.profile = await probe(self.server, command, slot_dir, self.output.text())
        if loading.cancelled_caught:
            raise _Failure(
                f"it was still not ready after {config.health_check_timeout:g} s, so swapper "
                f"stopped it. {failures.explain(self.output.text())} If it is only slow, raise "
                f"healthCheckTimeout; else check that it answers at {plan.url}{plan.health_path}."
            )
        if self.profile is None:
            unprobed = "`checkEndpoint: none` leaves no way to tell when it is ready"
            obstacle = obstacle or (
                "it does not answer like llama-server" if plan.health_path else unprobed
            )
        elif self.profile.snapshot_obstacle:
            obstacle = self.history.cannot_save = self.profile.snapshot_obstacle
        elif not obstacle:
            identify = identity.portable_identity if config.cluster else identity.local_identity
            files = await run_sync(identify, model, self.profile.model_path, abandon_on_cancel=True)
            self.history.identity = identity.digest(files, self.profile.identity)
            if files_before != await run_sync(identity.launch_identity, model):
                obstacle = "its files changed while it was loading"
        self.history.profile, self.history.snapshot_obstacle = self.profile, obstacle
        if self.profile and self.profile.generates:
            self._open_pool(self.profile, None if obstacle else folder, tasks)

    def _inspect(self) -> tuple[str, Flags, str | None]:
        command = Flags.of(self.model)
        return identity.launch_identity(self.model), command, command.api_key()

    async def _snapshot_folder(self) -> tuple[Path | None, str | None]:
        """The folder for this command, and why it gets no snapshots if it doesn't."""
        store = self.services.store
        obstacle = known_obstacle(self.model, self.history, self.services.config)
        if obstacle and not launch.uses_slot_dir(self.model):
            return None, obstacle
        try:
            folder = await store.folder(identity.command_key(self.model))
        except OSError as error:
            problem = f"{store.root} can't be written ({error.strerror}); set snapshots.dir"
            if launch.uses_slot_dir(self.model):
                raise _Failure(f"{problem}.") from None
        else:
            if obstacle or await store.make_room(0):
                return folder, obstacle
            problem = f"the disk of {store.root} is over nine tenths full, or maxSize is 0"
            if launch.uses_slot_dir(self.model):
                return folder, problem
        if problem != self.history.snapshot_obstacle:
            self.services.events.warn(f'"{self.model.id}" runs without snapshots: {problem}.')
        return None, problem

    def _open_pool(self, profile: Profile, folder: Path | None, tasks: TaskGroup) -> None:
        keeper = None
        if folder and self.history.identity:
            keeper = Keeper(
                self.model.id,
                self.server,
                profile,
                self.services.store,
                folder,
                self.history.identity,
                self.history.payoff,
                self.services.events,
            )
        self.pool = SlotPool(self.model, self.server, profile, keeper, self.history, tasks)
        tasks.start_soon(self.pool.run)
        for name, tag in self.model.slot_tags.items():
            if self.history.loads == 0 and max(tag.slots or [0]) >= profile.slots:
                self.services.events.warn(
                    f'The tag "{name}" of "{self.model.id}" names slot {max(tag.slots or [0])}, '
                    f"but its slots are 0 to {profile.slots - 1}. Change slotTags, or -np."
                )

    async def _measure(self, *, quickly: bool = False) -> None:
        accountant, is_here = self.services.accountant, Flags.of(self.model).runs_llama_here
        port = None if is_here else httpx.URL(self.server.url).port
        need = await accountant.measure(self.model, port, self._load_seconds, quickly=quickly)
        if need is not None and need != self._counted:
            self._counted = need
            self.services.dispatch(messages.Measured(self.model.id, need, accountant.budget))

    async def _keep_measuring(self) -> None:
        """While it is used: llama.cpp reserves its buffers again when its graph changes."""
        while True:
            await anyio.sleep(MEASURING_INTERVAL)
            self._used, is_busy = anyio.Event(), self.leases > 0
            await self._measure()
            if not is_busy:
                await self._used.wait()

    async def _keep_checking_health(self) -> None:
        healthy_at = time.monotonic()
        while self._health_path and (stall_timeout := self.services.config.stall_timeout):
            patience = min(stall_timeout, HEALTH_PATIENCE)
            await anyio.sleep(patience / 4)
            status = await health(self.server.url + self._health_path, timeout=patience / 2)
            if (
                self.leases and self.profile is None
            ):  # another server may answer nothing while it works
                patience = stall_timeout
            if status == 200 or (status is not None and self.leases):
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > patience:
                self._give_up()

    def _give_up(self) -> None:
        self._hangs = True
        self._fail("stopped answering, so swapper is replacing it.")

    async def _read_output(self, child: Child) -> None:
        def on_lines(lines: str) -> None:
            lines = self.services.config.redact(lines)
            self.output.add(lines)
            self.history.output.add(lines)
            if self.ready_at is None:
                self._readiness.heard(lines)
            self.services.events.publish("output", model=self.model.id, text=lines)

        await child.read_output(on_lines)
        self._output_ended.set()

    async def _notice_exit(self, child: Child) -> None:
        code = self.exit_code = await child.wait()
        with anyio.move_on_after(0.2):  # a grandchild may keep the pipe open
            await self._output_ended.wait()
        when = "while loading" if self.ready_at is None else "while serving"
        output = self.output.text()
        cause = failures.explain(output if self.ready_at is None else output[-2000:])
        self._fail(f"{failures.describe_exit(code)} {when}. {cause}")

    def _fail(self, what: str) -> None:
        if self.failure is None:
            message = self.services.config.redact(f'Model "{self.model.id}" {what}')
            self.failure = self.history.failure = message
            self.services.dispatch(messages.Broke(self.model.id))
            self.failed.set()
        self._life.cancel()

    async def _end(self) -> None:
        if self.child:
            is_stuck = self._hangs or (self.pool is not None and self.pool.lingers)
            await self.child.stop(SHORT_GRACE if is_stuck and not self.model.cmd_stop else None)
            with anyio.move_on_after(0.05):
                await self._output_ended.wait()


def known_obstacle(model: Model, history: History, config: Config) -> str | None:
    """Why the model's next start will have no snapshots, if that is known already."""
    if not config.snapshots:
        return "snapshots are turned off in the config"
    if history.payoff.never_helps:
        return "restoring them never saved this model any work"
    return history.cannot_save or launch.snapshot_obstacle(model)
