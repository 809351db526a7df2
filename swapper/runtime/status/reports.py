"""Building the status, for /api/status and all that shows it."""

from collections import Counter, defaultdict

from swapper import __version__
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.memory.fit_warnings import describe_overflow
from swapper.memory.needs import Figures, Need, raised_to
from swapper.runtime import explain
from swapper.runtime.calls import Call, OpenCalls
from swapper.runtime.models.history import context_of, kind_of
from swapper.runtime.models.managed import ManagedModel, Models
from swapper.runtime.pauses import Pauses
from swapper.runtime.services import Services
from swapper.scheduling.scheduler import Scheduler
from swapper.scheduling.state import ModelState
from swapper.system.devices import HOST
from swapper.telemetry.activity import Activity
from swapper.telemetry.status import (
    DeviceStatus,
    ModelStatus,
    SnapshotUse,
    Status,
    WaitingRequest,
)

LISTED_CALLS = 200


def describe_stopped(
    model: Model, config: Config, need: Need, figures: Figures | None = None
) -> ModelStatus:
    """What can be said of a model without a running swapper."""
    why_none = config.why_no_snapshots or engine_for(model).why_no_snapshots(with_doubts=True)
    return ModelStatus(
        id=model.id,
        aliases=list(model.aliases),
        resident=model.resident,
        memory=dict(need.memory or {}),
        memory_source=need.source,
        context=context_of(model, None, figures),
        kind=kind_of(model, has_chatted=False),
        load_seconds=_learned_load_seconds(figures),
        snapshots=_snapshot_use(why_none),
    )


def _learned_load_seconds(figures: Figures | None) -> float | None:
    return figures.learned.load_seconds if figures and figures.learned else None


def _snapshot_use(why_none: str | None) -> SnapshotUse:
    return SnapshotUse(enabled=not why_none, reason=why_none or "")


def _listed(waiting: list[Call]) -> list[Call]:
    """The oldest, and each caller's oldest, so that no backlog hides a chat."""
    firsts = {(call.owner, call.priority): call for call in reversed(waiting)}
    chosen = set([*dict.fromkeys([*firsts.values(), *waiting[:LISTED_CALLS]])][:LISTED_CALLS])
    return sorted(chosen, key=lambda call: call.progress.number)


class Reporter:
    def __init__(
        self,
        *,
        node: str,
        services: Services,
        scheduler: Scheduler,
        models: Models,
        calls: OpenCalls,
        pauses: Pauses,
        activity: Activity,
    ) -> None:
        self._node = node
        self._services = services
        self._scheduler = scheduler
        self._models = models
        self._calls = calls
        self._pauses = pauses
        self._activity = activity

    def status(self, owner: str | None = None) -> Status:
        """With an owner, it has no request or conversation of any other."""
        models = self._describe_models(owner)
        snapshots = self._services.caches.describe()
        pause = self._pauses.in_force()
        calls = [call for call in self._calls if owner in (None, call.owner)]
        waiting = [call for call in calls if not call.is_running]
        running = [call for call in calls if call.is_running]
        return Status(
            version=__version__,
            node=self._node,
            now=self._services.clock.wall(),
            paused=pause is not None,
            paused_until=pause.until if pause else None,
            memory=self._describe_devices(models, snapshots.memory.bytes),
            models=models,
            unusable=self._services.config.unusable,
            queue=self._describe_waits(_listed(waiting), may_name=owner is None),
            running=[call.describe() for call in running[:LISTED_CALLS]],
            totals=self._activity.totals_of(owner),
            snapshots=snapshots,
        )

    def _describe_devices(self, models: list[ModelStatus], in_ram: int) -> dict[str, DeviceStatus]:
        accountant = self._services.accountant
        budget = accountant.budget or {}
        totals = {device.name: device.total for device in accountant.devices}
        used: Counter[str] = Counter()
        for model in models:
            if model.id in self._scheduler.turns:
                used.update(model.memory)
        return {
            device: DeviceStatus(
                budget=budget.get(device, totals.get(device)),
                used=used[device],
                snapshots=in_ram if device == HOST else 0,
                total=totals.get(device),
                limited=device in budget,
            )
            for device in {**totals, **budget}
        }

    def _describe_waits(self, waiting: list[Call], *, may_name: bool) -> list[WaitingRequest]:
        served: defaultdict[str, dict[object, Call]] = defaultdict(dict)  # one for each caller
        for call in self._calls if waiting else ():
            if call.is_running and not call.progress.node:
                served[call.model][call.owner, call.priority] = call

        def describe(call: Call) -> WaitingRequest:
            models = explain.models_in_the_way(call, self._scheduler)
            running = (other for model in models for other in served[model].values())
            return WaitingRequest(
                id=call.progress.number,
                model=call.model,
                key=call.key_name or None,
                priority=call.priority.name.lower(),
                seconds=call.age,
                waiting_for=explain.waiting_reason(call, self._scheduler, self._models),
                turn_of=explain.whose_turn(call, running, may_name=may_name),
            )

        return [describe(call) for call in waiting]

    def _describe_models(self, owner: str | None) -> list[ModelStatus]:
        """Those of the config, and any that a reload has removed but that still have a process."""
        here = [call for call in self._calls if not call.progress.node]
        queued = Counter(call.model for call in here if not call.is_running)
        running = Counter(call.model for call in here if call.is_running)
        names = dict.fromkeys([*self._services.config.models, *self._scheduler.turns])
        return [self._describe_model(self._models[n], queued[n], running[n], owner) for n in names]

    def _describe_model(
        self, managed: ManagedModel, queued: int, in_flight: int, owner: str | None
    ) -> ModelStatus:
        model = managed.as_run
        history = managed.history
        process = managed.process
        state = self._scheduler.models[managed.name]
        need = self._memory_of(model)
        figures = self._services.accountant.figures.get(managed.name)
        downloaded = process.downloaded_bytes if process else None
        reasons = {"failed": history.failure, "parked": managed.stop_reason}
        return ModelStatus(
            id=managed.name,
            aliases=list(model.aliases),
            state=state.state,
            reason=explain.state_reason(state, reasons.get(state.state, "")),
            resident=model.resident,
            queued=queued,
            in_flight=in_flight,
            loads=managed.loads,
            load_progress=self._load_progress(state) if downloaded is None else None,
            downloaded_bytes=downloaded,
            average_reply_seconds=self._activity.average_reply_seconds(managed.name),
            load_seconds=state.load_seconds or _learned_load_seconds(figures),
            memory=dict(need.memory or {}),
            memory_source=need.source,
            degraded=self._why_degraded(managed),
            context=context_of(model, history.capabilities, figures),
            kind=kind_of(model, has_chatted=history.chatted_at > 0),
            slots=process.cache.describe_slots(owner) if process and process.cache else [],
            open_port=history.standing.is_port_open,
            snapshots=_snapshot_use(history.cache.why_no_snapshots(model, self._services.config)),
        )

    def _why_degraded(self, managed: ManagedModel) -> str:
        accountant = self._services.accountant
        overflow = describe_overflow(accountant.overflow_of(managed.name))
        idle = accountant.idle_gpus.why(managed.as_run)
        return idle or overflow or managed.history.sizing.degraded

    def _load_progress(self, state: ModelState) -> float | None:
        """From 0 to nearly 1, going by its last load."""
        if state.turn is None or state.turn.phase != "starting" or not state.start_seconds:
            return None
        elapsed = self._services.clock.now() - state.turn.started_at
        return min(0.99, elapsed / state.start_seconds)

    def _memory_of(self, model: Model) -> Need:
        """What it is counted for, or what it has really taken where that is more."""
        accountant = self._services.accountant
        need = accountant.need(model)
        turn = self._scheduler.turns.get(model.id)
        if turn and turn.phase == "parked":
            return Need(dict(turn.spec.need or {}), "measured")
        if turn and turn.spec.need is not None:
            need = Need(dict(turn.spec.need), need.source)
        return raised_to(need, accountant.taken_by(model))
