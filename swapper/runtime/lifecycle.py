"""Doing what the scheduler asks for a model: assess it, start it, and account for its end."""

from collections import defaultdict

import anyio

from swapper.config.types import Model
from swapper.engines import failures
from swapper.runtime import sizing
from swapper.runtime.history import History
from swapper.runtime.instance import Instance, Services
from swapper.scheduling import messages
from swapper.scheduling.eviction import Spec, usage
from swapper.scheduling.scheduler import Scheduler
from swapper.system.ports import choose_port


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
            asked, seconds = self._histories[name].sizing, None
            # An odd file or driver must not leave its requests waiting.
            with services.events.containing_faults("sizing a model"):
                learned = (await asked.assess(model, accountant)).learned
                seconds = learned.load_seconds if learned else None
            if self._histories[name].sizing is asked:  # else a newer assessment follows
                need = accountant.need(asked.applied_to(model)).memory
                services.dispatch(messages.Assessed(name, need, accountant.budget, seconds))

    def start(self, model: Model) -> None:
        history, config = self._histories[model.id], self._services.config
        if history.sizing.degraded:
            self._services.events.warn(f'"{model.id}" runs degraded: {history.sizing.degraded}.')
        taken = {instance.port for instance in self.instances.values()}
        port = model.port and choose_port(model.port, taken, config.ports)
        self.instances[model.id] = Instance(model, port, history, self._services)
        self.stop_reasons.pop(model.id, None)
        self._services.jobs.start("running a model", self._run, self.instances[model.id])

    def stop(self, name: str, reason: str) -> None:
        self.stop_reasons[name] = reason
        self.instances[name].ask_to_stop()

    async def _run(self, instance: Instance) -> None:
        name, beside = instance.model.id, self._evictable_beside(instance.model.id)
        events = self._services.events
        with events.containing_faults("stopping a model"):
            await instance.run()
        del self.instances[name]
        # What went wrong with a command that has since been replaced says nothing of the new one.
        failed = instance.failure is not None and instance.history is self._histories[name]
        if failed and instance.ready_at is None:
            with events.containing_faults("sizing a model"):
                failed = not self._try_otherwise(instance, beside | self._evictable_beside(name))
        if instance.failure:
            self.stop_reasons[name] = instance.history.failure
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
        held, accountant = usage(beside.values()), services.accountant
        # The kernel's killer leaves no word, and a server often dies before it has written its own.
        may_have = failures.OUT_OF_MEMORY.search(output) or (instance.exit_code or 0) < 0
        if change := may_have and history.sizing.shrink_or_evict(model, accountant, held, output):
            history.failure = "it ran out of memory"
            again = f"Trying again {change}."
            services.events.warn(f'"{model.id}" ran out of memory while loading. {again}')
            return True
        if failures.OUT_OF_MEMORY.search(output):
            history.failure += f" {sizing.shortage(instance.model, accountant)}".rstrip()
        if history.previous_sizing:
            history.sizing, history.previous_sizing = history.previous_sizing, None
            history.resize_failure = history.failure
            return True
        return False
