"""What the layers above may know of the runtime's state. None of it changes that state."""

import time
from collections.abc import Collection
from functools import partial
from typing import Final

import anyio

from swapper.cache.records import Record
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.base import Kind
from swapper.runtime import abilities, explain, sessions, status
from swapper.runtime.calls import Call
from swapper.runtime.core import Core
from swapper.runtime.history import why_no_snapshots
from swapper.system.devices import Memory


class ModelView:
    """One model at one moment, so don't keep it across an `await`."""

    def __init__(self, core: Core, name: str) -> None:
        self._core, self._history, self.name = core, core.histories[name], name
        known, instance = core.scheduler.models.get(name), core.instances.get(name)
        self.state: Final = known.state if known else "stopped"
        self.is_serving: Final = core.serving(name) is not None
        self.is_leaving: Final = bool(known and known.turn and known.turn.leaving)
        idle_limit = known.turn.idle_limit if known and known.turn else 0.0
        is_idle = known and known.turn and known.turn.ready_at and not known.turn.admitted
        self.stays_for: Final = idle_limit - (
            time.monotonic() - known.last_used if known and is_idle else 0
        )
        self.load_seconds: Final = known.start_seconds if known else None
        self.open_calls: Final = core.open_calls[name]
        self.has_loaded: Final = self._history.loads > 0
        self.chatted_at: Final = self._history.chatted_at
        self.capabilities: Final = self._history.capabilities  # of its latest process
        self.identity: Final = self._history.identity
        self.seconds_per_token: Final = self._history.stats.evaluating.time_for(1)
        self.bytes_per_token: Final = self._history.stats.bytes_per_token
        self.output = self._history.output
        self._slots = instance.slots if instance else []

    # The rest is only for models that are in the config.

    def tags(self) -> list[str]:
        return self._history.known_tags(self._core.as_run(self.name))

    def tags_by_slot(self) -> list[frozenset[str]]:
        model, found = self._core.as_run(self.name), self.capabilities
        count = found.slots if found else engine_for(model).size().slots or 1
        return [self._history.tags_of(model, slot) for slot in range(count)]

    def context(self) -> int | None:
        """As clients are told it, so a figure in the config wins."""
        model, figures = self._core.as_run(self.name), self._core.accountant.figures.get(self.name)
        return model.capabilities.context or abilities.context_of(model, self._history, figures)

    def kind(self) -> Kind | None:
        return abilities.kind_of(self._core.as_run(self.name), self._history)

    def abilities(self) -> frozenset[str] | None:
        return abilities.abilities_of(self._core.as_run(self.name), self._history)

    def need(self) -> Memory | None:
        return self._core.accountant.need(self._core.as_run(self.name)).memory

    def would_evict(self) -> list[str] | None:
        """None if it can never fit."""
        return self._core.scheduler.would_evict(self.name, self.need())

    def may_have_snapshots(self) -> bool:
        return not why_no_snapshots(self._core.as_run(self.name), self._history, self._core.config)

    def in_slots(self) -> list[Record]:
        return [slot.record for slot in self._slots if slot.record]

    def in_snapshots(self) -> list[tuple[Record, str]]:
        """The most recent ones, each with the identity of the server that made it."""
        found = sessions.recent_snapshots(self._core, self.name)
        return [(snapshot.record, snapshot.identity) for snapshot in found]


class View:
    def __init__(self, core: Core) -> None:
        self._core, self.node = core, core.node
        self.calls: Final[Collection[Call]] = core.calls.values()
        self.model = partial(ModelView, core)
        self.waiting_reason = partial(
            explain.waiting_reason, scheduler=core.scheduler, instances=core.instances
        )
        self.status = partial(status.describe, core)
        self.pause = partial(status.describe_pause, core)
        self.plan = partial(status.plan, core)
        self.sessions = partial(sessions.list_sessions, core)

    @property
    def is_closing(self) -> bool:
        return self._core.scheduler.closing

    @property
    def is_paused(self) -> bool:
        return self._core.pauses.current is not None

    @property
    def has_shut_down(self) -> bool:
        return self._core.has_shut_down

    def processes(self) -> list[tuple[Model, int, str]]:
        """Of each that isn't parked: its model as it was started, its port and its phase."""
        turns, instances = self._core.scheduler.turns, sorted(self._core.instances.items())
        phases = {name: turn.phase.replace("parking", "stopping") for name, turn in turns.items()}
        return [
            (i.model, i.port, phases[name]) for name, i in instances if phases[name] != "parked"
        ]

    def memory(self) -> dict[str, tuple[int, int]]:
        """By device: what models may take, and what they count for now."""
        accountant, used = self._core.accountant, self._core.scheduler.used()
        budget = accountant.budget or accountant.capacity
        return {device: (size, used.get(device, 0)) for device, size in budget.items()}

    async def refresh(self, max_age: float, *, disk: bool = False) -> None:
        """Look again at what other programs have done to the devices, and perhaps to the disk."""
        await self._core.accountant.refresh(max_age)
        if disk:
            with anyio.move_on_after(1):  # it may hang
                await self._core.store.look()
