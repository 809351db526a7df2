"""Doing what the scheduler asks for a model: assess it, start it, and account for its end."""

from collections import defaultdict

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import engine_for, failures
from swapper.runtime import sizing
from swapper.runtime.history import History
from swapper.runtime.instance import Instance, Purpose
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.scheduling.eviction import Spec, usage
from swapper.scheduling.scheduler import Scheduler
from swapper.system.ports import choose_port, is_listening


class Lifecycle:
    def __init__(
        self, services: Services, scheduler: Scheduler, histories: dict[str, History]
    ) -> None:
        self._services, self._scheduler, self._histories = services, scheduler, histories
        self.instances: dict[str, Instance] = {}
        self.stop_reasons: dict[str, str] = {}
        self._assessing: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def assess(self, name: str) -> None:
        services, accountant = self._services, self._services.accountant
        async with self._assessing[name]:  # so that an older result never replaces a newer one
            if (model := services.config.models.get(name)) is None:
                return
            history = self._histories[name]
            asked, seconds, obstacle = history.sizing, None, None
            # An odd file or driver must not leave its requests waiting.
            with services.events.containing_faults("sizing a model"):
                learned = (await asked.assess(model, accountant)).learned
                seconds = learned.load_seconds if learned else None
                obstacle = await self._obstacle(model)
            if self._histories[name].sizing is asked:  # else a newer assessment follows
                if obstacle:
                    failure = f'Model "{name}" could not start: {obstacle}'
                    history.failure = self.stop_reasons[name] = services.config.redact(failure)
                need = asked.need(model, accountant)
                figures = need, accountant.budget, seconds
                services.dispatch(messages.Assessed(name, *figures, is_doomed=bool(obstacle)))

    async def _obstacle(self, model: Model) -> str | None:
        """With nothing running, nobody loses by a start, and the server's own words are best."""
        if not self.instances or model.id in self.instances:
            return None
        engine, running = engine_for(model), [i.model for i in self.instances.values()]
        ours = {i.port for i in self.instances.values()}
        is_ours = any(other.fixed_address == model.fixed_address for other in running)
        port = None if is_ours else engine.own_port()
        if port and port not in ours and await run_sync(is_listening, port):
            return failures.port_taken(port)
        return await run_sync(engine.obstacle)

    def start(self, model: Model, purpose: Purpose) -> None:
        history, config = self._histories[model.id], self._services.config
        if history.sizing.degraded:
            self._services.events.warn(f'"{model.id}" runs degraded: {history.sizing.degraded}.')
        taken = {instance.port for instance in self.instances.values()}
        port = model.port and choose_port(model.port, taken, config.ports)
        self.instances[model.id] = Instance(model, port, history, self._services, purpose)
        self.stop_reasons.pop(model.id, None)
        self._services.jobs.start("running a model", self._run, self.instances[model.id])

    def stop(self, name: str, reason: str) -> None:
        self.stop_reasons[name] = reason
        self.instances[name].ask_to("stop")

    def park(self, name: str, reason: str) -> None:
        self.stop_reasons[name] = reason
        self.instances[name].ask_to("park")

    async def _run(self, instance: Instance) -> None:
        name, beside = instance.model.id, self._evictable_beside(instance.model.id)
        events = self._services.events
        with events.containing_faults("stopping a model"):
            await instance.run()
        del self.instances[name]
        # What went wrong with a command that has since been replaced says nothing of the new one.
        failed = instance.failure is not None and instance.history is self._histories[name]
        failed = failed and not instance.is_waking  # its requests get a new process
        if failed and instance.ready_at is None:
            with events.containing_faults("sizing a model"):
                failed = not self._try_otherwise(instance, beside | self._evictable_beside(name))
        if instance.failure and instance.is_waking:
            events.warn(instance.failure)
            self.stop_reasons[name] = "it could not be woken"
        elif instance.failure:
            self.stop_reasons[name] = instance.history.failure
        elif instance.stop_reason:
            self.stop_reasons[name] = instance.stop_reason
        instance.gone.set()
        self._services.dispatch(messages.Exited(name, failed))

    def _evictable_beside(self, name: str) -> dict[str, Spec]:
        turns = self._scheduler.turns.items()
        return {other: t.spec for other, t in turns if other != name and not t.spec.resident}

    def _try_otherwise(self, instance: Instance, beside: dict[str, Spec]) -> bool:
        """After a failed load: whether its requests should wait for another try."""
        services, history, output = self._services, instance.history, instance.output.text()
        if (model := services.config.models.get(instance.model.id)) is None:
            return False
        if str(services.store.ram.folder.path) in output and not history.cannot_mount_ram:
            history.cannot_mount_ram = True  # as in Docker Desktop, which shares few folders
            return True
        accountant = services.accountant
        cause = failures.shortage_in(output, instance.exit_code)
        held = usage(beside.values())
        if cause and (change := history.sizing.plan_retry(model, accountant, held, cause)):
            what = "ran out of memory"
            if isinstance(cause, failures.Killed):
                what = "was killed"  # perhaps by the kernel
            history.failure = f"it {what}"
            services.events.warn(f'"{model.id}" {what} while loading. Trying again {change}.')
            return True
        history.sizing.retry = None
        if isinstance(cause, failures.OutOfMemory):
            history.failure += f" {sizing.shortage(instance.model, accountant)}".rstrip()
        if history.previous_sizing:
            history.sizing, history.previous_sizing = history.previous_sizing, None
            history.resize_failure = history.failure
            return True
        return False
