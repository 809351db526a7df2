"""The books: what each model needs, what the running ones hold, and what the budget is."""

import math
from collections.abc import Iterable, Sequence

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import find_unmeasured
from swapper.memory import budget, learned, needs
from swapper.memory.assumed import assumed_use
from swapper.memory.idle_gpus import IdleGpus
from swapper.memory.learned import Learned
from swapper.memory.meter import Meter, read_devices
from swapper.memory.needs import Figures, Need, Room
from swapper.system import host
from swapper.system.clock import Clock
from swapper.system.devices import HOST, Device, Memory, larger, measured_gpus_of
from swapper.telemetry.events import Events

RELEASE_TIMEOUT = 20
WORTH_WRITING = 1.01  # growth of a peak


class Accountant:
    def __init__(
        self, setting: budget.Setting, events: Events, clock: Clock, models: Iterable[Model] = ()
    ) -> None:
        """The programs of the `models` are asked about GPUs that can't be measured."""
        self.setting = setting
        self._events = events
        self._clock = clock
        self._unmeasured = find_unmeasured(models)
        self.devices = read_devices((), self._unmeasured)
        self.idle_gpus = IdleGpus(self.devices, self._unmeasured, events)
        self.foreign = {device.name: device.used for device in self.devices}
        self.figures: dict[str, Figures] = {}
        self.snapshot_bytes = 0  # in RAM; the RAM tier keeps it true
        self._models_ram: int | None = 0
        self._meters: dict[str, tuple[Meter, Figures | None]] = {}
        self._residents: list[Model] = []  # loaded or not, as one may start at any time
        self._unwritten: dict[str, Learned] = {}
        self._warned: set[str] = set()
        self._read_at = 0.0
        self._reading = anyio.Lock()

    @property
    def budget(self) -> Memory | None:
        return budget.resolve(self.setting, self.devices, self.foreign)

    @property
    def capacity(self) -> Memory:
        """The budget if no other program held anything; every device's, where there is none."""
        return budget.resolve(self.setting or "auto", self.devices, {}) or {}

    @property
    def taken(self) -> Memory:
        """What other programs hold, on the devices where that lowers the budget."""
        capacity = self.capacity
        budget = self.budget or {}
        return {d: self.foreign[d] for d, size in budget.items() if size < capacity.get(d, 0)}

    def mapped(self) -> int:
        """RAM that running models use and the system counts as free."""
        return sum(max(0, m.held.get(HOST, 0) - m.private) for m, _ in self._meters.values())

    def need(self, model: Model) -> Need:
        return needs.need_of(model, self.figures.get(model.id), self.room_for(model))

    def room_for(self, model: Model) -> Room:
        whole = Room(self.devices, self.budget or {}, self.foreign)
        residents = ((other, self.figures.get(other.id)) for other in self._residents)
        return needs.room_for(model, whole, residents)

    def taken_by(self, model: Model) -> Memory:
        """What it has been seen to hold, which neither the budget nor `vram` caps."""
        figures = self.figures.get(model.id)
        if model.vram is None and figures and figures.learned:
            return figures.learned.peak
        return self._meters[model.id][0].held if model.id in self._meters else {}

    def spare_ram(self, model: Model) -> int | None:
        """Three quarters of what the budget leaves beside this model and the loaded ones.

        The rest is for the allocator, which is slow to hand freed memory back. None with no limit.
        """
        if (room := (self.budget or {}).get(HOST)) is None:
            return None
        for meter, _ in (pair for name, pair in self._meters.items() if name != model.id):
            held = meter.held or (meter.estimate.memory if meter.estimate else {})
            room -= held.get(HOST, 0)
        figures = self.figures.get(model.id)
        if model.vram is not None and HOST in (declared := self.need(model).memory or {}):
            room = min(room, declared[HOST])
        # Not its peak, which holds the very cache that this room is for.
        whole = needs.estimate_of(figures, self.room_for(model))
        estimate = whole.parts[HOST] if whole else None
        loaded = figures.learned.loaded.get(HOST, 0) if figures and figures.learned else None
        if estimate is None:
            return room // 4 if loaded is None else (room - loaded) * 3 // 4
        return (room - max(estimate.total, (loaded or 0) + estimate.growth)) * 3 // 4

    def expect_models(self, now: Sequence[Memory | None], soon: Sequence[Memory | None]) -> None:
        """The needs of the models that run, and of those that will after the present swap."""
        if HOST in (self.budget or ()) and None in (*now, *soon):
            self._models_ram = None  # a model of unknown size runs alone
        else:
            self._models_ram = max(sum(n.get(HOST, 0) for n in needs if n) for needs in (now, soon))

    async def ram_for_snapshots(self) -> int:
        """What is left of the host's budget, and of the RAM that is really there."""
        if (models_need := self._models_ram) is None:
            return 0
        meters = [meter for meter, _ in self._meters.values()]
        before = self.snapshot_bytes

        def read() -> Device:
            for meter in meters:
                meter.look_at_ram()
            return host.read()

        ram = await run_sync(read)
        ours = sum(meter.private for meter in meters) + max(before, self.snapshot_bytes)
        room = budget.capacity(ram) - max(0, ram.used - ours)
        return min(room, self.capacity.get(HOST, room)) - models_need

    def has_measured(self, model: Model) -> bool:
        figures = self.figures.get(model.id)
        return bool(figures and figures.learned and not figures.is_in_doubt)

    def cache_per_token(self, model: Model) -> float:
        figures = self.figures.get(model.id)
        if not (figures and figures.estimate and figures.estimator):
            return 0
        return figures.estimate.cache / max(1, figures.estimator.context)

    def advice(self, model: Model, within: Memory) -> str:
        figures = self.figures.get(model.id)
        return figures.estimator.advice(within) if figures and figures.estimator else ""

    async def examine(self, model: Model, *, precise: bool = False) -> Figures:
        """What is known of the model, without entering it in the books."""
        known = self.figures.get(model.id)
        figures = await run_sync(lambda: needs.gather(model, self.devices, known, precise=precise))
        self._warn_once(figures.warning)
        return figures

    async def assess(self, model: Model) -> Figures:
        """Before a load, look again at the model's files and at what other programs hold."""
        self.figures[model.id] = found = await self.examine(model, precise=self.setting is not None)
        await self.refresh()
        return found

    async def survey(self, models: Sequence[Model]) -> None:
        """Note all of the config's models, with quick figures for those that have none yet."""
        self._residents = [model for model in models if model.resident]
        for model in models:
            if model.id not in self.figures:
                self.figures.setdefault(model.id, await self.examine(model))

    async def refresh(self, max_age: float = 0) -> None:
        is_fixed = isinstance(self.setting, int) or self.setting is None
        if not is_fixed and self._clock.now() - self._read_at >= max_age:
            self._read_at = self._clock.now()
            async with self._reading:
                meters = [meter for meter, _ in self._meters.values()]
                self.devices = await run_sync(self._read_devices, meters)
                self.foreign = {d.name: self._foreign(d, meters) for d in self.devices}

    def _read_devices(self, meters: list[Meter]) -> list[Device]:
        for meter in meters:
            meter.look(quickly=True)
        return read_devices({pid for meter in meters for pid in meter.pids}, self._unmeasured)

    def _foreign(self, device: Device, meters: list[Meter]) -> int:
        if device.name == HOST:
            if any(HOST in meter.assumed and not meter.held for meter in meters):
                return self.foreign[HOST]  # how far its load has got can't be told
            ours = sum(meter.private for meter in meters) + self.snapshot_bytes
            return max(0, device.used - ours)
        own = [(meter, device.held_by(meter.pids)) for meter in meters]
        if any(size is None and not meter.held for meter, size in own):
            return self.foreign.get(device.name, 0)  # a load is under way that can't be told apart
        ours = sum(meter.held.get(device.name, 0) if size is None else size for meter, size in own)
        return max(0, device.used - ours)

    # One process

    async def open(self, model: Model) -> Meter:
        figures = self.figures.get(model.id)
        has_gpus = bool(measured_gpus_of(self.devices))
        estimate = needs.estimate_of(figures, self.room_for(model))
        meter = await run_sync(Meter, estimate, True) if has_gpus else Meter(estimate, False)
        meter.assumed = assumed_use(model, estimate, self.devices)
        for other, _ in self._meters.values():
            other.is_disturbed = True
            meter.is_disturbed |= not other.held
        self._meters[model.id] = meter, figures
        return meter

    async def reassess(self, model: Model, fingerprint_has_changed: bool) -> None:
        """Once it has loaded, what a wrapper hid or a download has brought can be seen."""
        meter, figures = self._meters[model.id]
        if figures and (fingerprint_has_changed or figures.estimator is None):
            found = await self.examine(model)
            if self.figures.get(model.id) is figures:  # else a reload has replaced the model
                self.figures[model.id] = found
            self._meters[model.id] = (meter, found)
            meter.estimate = needs.estimate_of(found, self.room_for(model))
            meter.assumed = assumed_use(model, meter.estimate, self.devices)

    def must_measure_first(self, model: Model) -> bool:
        """Before it serves: for its first figure, or before another load blurs a GPU's change."""
        return bool(measured_gpus_of(self.devices) or model.park) or not self.has_measured(model)

    async def measure(
        self, model: Model, port: int | None, load_seconds: float, *, quickly: bool
    ) -> Memory | None:
        """What the running model counts for now."""
        meter, figures = self._meters[model.id]
        is_first = not meter.held
        held = await run_sync(lambda: meter.sample(port, quickly=quickly))
        if figures is None:
            return None
        before = figures.learned
        if is_first and before:
            meter.overflowed = needs.short_of(before.loaded, held, meter.overflowed)
        if meter.overflowed:  # what it holds there is less than it needs, so nothing is learned
            return larger(needs.need_of(model, figures, self.room_for(model)).memory or {}, held)
        if is_first and (figures.is_in_doubt or meter.is_in_doubt):
            # Another program would hardly start during two loads, and take the same each time.
            earlier = sum(before.loaded.values()) if before else 0
            is_confirmed = math.isclose(sum(held.values()), earlier, rel_tol=0.1)
            before = None if figures.is_in_doubt else before
            figures.is_in_doubt = meter.is_in_doubt and not is_confirmed
        peak = larger(before.peak if before else {}, held)
        if before is None and figures.estimate:  # RAM that the first long prompt will touch
            peak[HOST] += figures.estimate.parts[HOST].growth
        loaded = held if is_first or before is None else before.loaded
        grew = not before or any(n > before.peak.get(d, 0) * WORTH_WRITING for d, n in peak.items())
        if grew or is_first:
            at_least = dict(figures.at_least) if figures.at_least else None
            figures.learned = Learned(learned.VERSION, loaded, peak, load_seconds, at_least)
            if not figures.is_in_doubt:
                self._unwritten[figures.key] = figures.learned
        need = needs.need_of(model, figures, self.room_for(model))
        return needs.raised_to(need, held).memory

    def overflow_of(self, name: str) -> list[str]:
        """The GPUs from which the driver may have moved a part of this running model to RAM."""
        return self._meters[name][0].overflowed if name in self._meters else []

    def meter_of(self, name: str) -> Meter:
        return self._meters[name][0]

    def note_change(self, name: str) -> None:
        """It takes or frees memory, which blurs what the others measure by a device's change."""
        for other, (meter, _) in self._meters.items():
            meter.is_disturbed |= other != name

    async def write(self) -> None:
        while self._unwritten:
            try:
                await run_sync(learned.write, *self._unwritten.popitem())
            except OSError as error:
                self._warn_once(
                    f"Measured figures can't be stored ({error.strerror}), so they will be "
                    "measured again after a restart. Set XDG_STATE_HOME to a writable folder."
                )

    async def close(self, name: str) -> None:
        """Wait until the memory of a process that has exited is really free.

        Drivers report it late, and a server that makes itself fit would quietly shrink.
        """
        if name not in self._meters:
            return
        meter = self._meters[name][0]
        began = self._clock.now()
        try:
            while measured_gpus_of(self.devices) and (gpus := await run_sync(meter.unreleased)):
                if (waited := self._clock.now() - began) > RELEASE_TIMEOUT:
                    where = f"{' and '.join(gpus)} still shows its memory in use"
                    fix = "Going on; if it is a container, give it a cmdStop"
                    self._events.warn(f'{RELEASE_TIMEOUT} s after "{name}" ended, {where}. {fix}.')
                    break
                await anyio.sleep(min(0.1, 0.005 + waited / 10))
        finally:
            del self._meters[name]
            self.note_change(name)

    def _warn_once(self, message: str) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            self._events.warn(message)
