"""Answers to the questions that the layers above ask of the runtime's state."""

from typing import Any, Final

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Record
from swapper.config.sections import Advertised
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.base import Kind
from swapper.memory.budget import Setting
from swapper.memory.plan import describe_plan
from swapper.runtime import explain
from swapper.runtime.calls import Call, OpenCalls
from swapper.runtime.models.history import (
    abilities_of,
    advertised,
    context_of,
    kind_of,
    listed_by_server,
)
from swapper.runtime.models.managed import ManagedModel, Models
from swapper.runtime.pauses import Pauses
from swapper.runtime.services import Services
from swapper.scheduling.scheduler import Scheduler
from swapper.system.devices import Memory
from swapper.telemetry.status import DeviceOnNode, PauseStatus


class ModelView:
    """One model at one moment, so don't keep it across an `await`."""

    def __init__(
        self, model: ManagedModel, services: Services, scheduler: Scheduler, open_calls: int
    ) -> None:
        self._model = model
        self._history = model.history
        self._services = services
        self._scheduler = scheduler
        self._known = scheduler.models.get(model.name)  # None for a peer's or another node's
        self._turn = scheduler.turns.get(model.name)
        self.name: Final = model.name
        self.state: Final = self._known.state if self._known else "stopped"
        self.open_calls: Final = open_calls
        self.is_serving: Final = self._turn is not None and self._turn.phase == "ready"
        self.is_leaving: Final = self._turn is not None and bool(self._turn.leaving)
        self.has_loaded: Final = model.loads > 0
        self.load_seconds: Final = self._known.start_seconds if self._known else None
        self.chatted_at: Final = self._history.chatted_at
        self.capabilities: Final = self._history.capabilities  # of its latest process
        self.identity: Final = self._history.cache.identity
        self.output: Final = model.output

    @property
    def stays_for(self) -> float:
        """The seconds until its ttl ends, if nobody uses it meanwhile."""
        turn = self._turn
        if turn is None or self._known is None:
            return 0.0
        if turn.admitted or not turn.ready_at:
            return turn.idle_limit
        return turn.idle_limit - (self._services.clock.now() - self._known.last_used)

    @property
    def as_run(self) -> Model:
        return self._model.as_run

    @property
    def seconds_per_token(self) -> float | None:
        return self._history.cache.seconds_per_token

    @property
    def bytes_per_token(self) -> float:
        return self._history.cache.bytes_per_token

    def tags(self) -> list[str]:
        return self._model.known_tags()

    def tags_by_slot(self) -> list[frozenset[str]]:
        if self.capabilities:
            count = self.capabilities.slots
        else:
            count = engine_for(self._model.as_run).size().slots or 1
        return [self._model.tags_of(slot) for slot in range(count)]

    def context(self) -> int | None:
        """The tokens for one request, as clients are told it. A figure in the config wins."""
        model = self._model.as_run
        figures = self._services.accountant.figures.get(self.name)
        stated = model.capabilities.context or listed_by_server(model, self._history).context
        return stated or context_of(model, self.capabilities, figures)

    def advertised(self) -> Advertised:
        return advertised(self._model.as_run, self._history)

    def kind(self) -> Kind | None:
        return kind_of(self._model.as_run, has_chatted=self.chatted_at > 0)

    def abilities(self) -> frozenset[str] | None:
        return abilities_of(self._model.as_run, self._history)

    def need(self) -> Memory | None:
        return self._model.need

    def would_evict(self) -> list[str] | None:
        """The models that would have to leave for it. None if it can never fit."""
        return self._scheduler.would_evict(self.name, self.need())

    def evict_costs(self) -> list[int] | None:
        """Those of the models that a request for it would unload. None if it can never fit."""
        victims = self._scheduler.would_displace(self.name, self.need())
        return None if victims is None else [victim.evict_cost for victim in victims]

    def may_have_snapshots(self) -> bool:
        config = self._services.config
        return not self._history.cache.why_no_snapshots_next(self._model.as_run, config)

    def in_slots(self) -> list[Record]:
        cache = self._model.process.cache if self._model.process else None
        return [held.record for held in cache.conversations()] if cache else []

    def in_snapshots(self) -> list[tuple[Record, str]]:
        """The most recent ones, each with the identity of the server that made it."""
        return self._history.cache.recent(self._model.as_run)


class View:
    def __init__(
        self,
        *,
        node: str,
        services: Services,
        scheduler: Scheduler,
        models: Models,
        calls: OpenCalls,
        pauses: Pauses,
    ) -> None:
        self.node: Final = node
        self.calls: Final = calls
        self._services = services
        self._scheduler = scheduler
        self._models = models
        self._pauses = pauses

    def model(self, name: str) -> ModelView:
        open_calls = self.calls.count_for(name)
        return ModelView(self._models[name], self._services, self._scheduler, open_calls)

    def waits_for_model(self, call: Call) -> bool:
        is_queued = call.progress.phase == "queued"
        return is_queued and not self._scheduler.waits_for_slot(call.progress.number)

    def waiting_reason(self, call: Call) -> str:
        return explain.waiting_reason(call, self._scheduler, self._models)

    @property
    def is_closing(self) -> bool:
        return self._scheduler.closing

    @property
    def is_paused(self) -> bool:
        return self._pauses.current is not None

    def describe_pause(self, warning: str) -> PauseStatus:
        pause = self._pauses.in_force()
        until = pause.until if pause else None
        return PauseStatus(paused=pause is not None, paused_until=until, warning=warning)

    def processes(self) -> list[tuple[Model, int, str]]:
        """Of each that isn't parked: its model as it was started, its port and its phase."""
        found: list[tuple[Model, int, str]] = []
        for name, turn in sorted(self._scheduler.turns.items()):
            process = self._models[name].process
            if process and turn.phase != "parked":
                phase = "stopping" if turn.phase == "parking" else turn.phase
                found.append((process.model, process.port, phase))
        return found

    def memory(self) -> dict[str, DeviceOnNode]:
        """By device: what models may take, and what they count for now."""
        accountant = self._services.accountant
        used = self._scheduler.used()
        budget = accountant.budget or accountant.capacity
        return {
            device: DeviceOnNode(budget=size, used=used.get(device, 0))
            for device, size in budget.items()
        }

    async def refresh(self, max_age: float, *, disk: bool = False) -> None:
        """Look again at what other programs have done to the devices, and perhaps to the disk."""
        await self._services.accountant.refresh(max_age)
        if disk:
            with anyio.move_on_after(1):  # it may hang
                await self._services.caches.look_at_disk()

    async def plan(self, only: str | None, setting: Setting) -> dict[str, Any]:
        """What `swapper models plan` shows, for all models or only one."""
        accountant = self._services.accountant
        await accountant.refresh()
        models = [model.as_run for model in self._models.configured()]
        examined = [(m, await accountant.examine(m, precise=m.id == only)) for m in models]
        return await run_sync(describe_plan, accountant, examined, only, setting)
