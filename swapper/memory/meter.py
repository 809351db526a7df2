"""Measuring one running model. Every method blocks, so call it in a thread."""

from collections.abc import Collection
from dataclasses import replace

import psutil

from swapper.config.units import MIB
from swapper.engines import find_unmeasured
from swapper.engines.estimator import Estimate
from swapper.system import amd, host, nvidia
from swapper.system.devices import HOST, Device, Memory, Unmeasured, larger
from swapper.system.ports import is_listening_in
from swapper.system.process import family_of
from swapper.system.resident import Resident, held_by

NOISE = 64 * MIB  # other programs change a device's use by about this much
LIKELY_GROWTH = 512 * MIB  # of a loaded model. Far more is taken for another program's memory


def read_devices(pids: Collection[int] = (), unmeasured: Unmeasured | None = None) -> list[Device]:
    """A unified GPU is part of the host, to which it adds its carve-out."""
    unmeasured = unmeasured or find_unmeasured(())
    gpus = [
        replace(gpu, place=unmeasured.places.get(gpu.name))
        for gpu in (*read_gpus(pids), *unmeasured.gpus)
    ]
    ram = replace(host.read(), working_set=unmeasured.working_set)
    unified = tuple(gpu for gpu in gpus if gpu.is_unified)
    total = ram.total + sum(gpu.total for gpu in unified)
    used = ram.used + sum(min(gpu.used, gpu.total) for gpu in unified)
    own = (gpu for gpu in gpus if not gpu.is_unified)
    return [*own, replace(ram, total=total, used=used, integrated=unified)]


def read_gpus(pids: Collection[int] = ()) -> list[Device]:
    return [*nvidia.read(), *amd.read(pids)]


class Meter:
    """Made before the process starts, as some use can be told only from a device's change."""

    def __init__(self, estimate: Estimate | None, has_gpus: bool) -> None:
        self.estimate = estimate
        self._has_gpus = has_gpus
        gpus = self._gpus()
        self._before = {gpu.name: gpu.not_held_by_others(()) for gpu in gpus}
        self._has_unified = any(gpu.is_unified for gpu in gpus)
        self._pids_before = {pid for gpu in gpus for pid in gpu.processes}
        self._host_before = host.in_use()
        self._freed_at: dict[str, int] = {}  # by GPU: the use at which our share is back
        self._by_change: dict[str, int] | None = None
        self._awake: tuple[dict[str, int], dict[str, int]] | None = None  # as `note_parking` found
        self._adopted: set[int] = set()
        self._gpus_used: set[str] = set()
        self._in_unified = 0  # its buffers on a GPU that shares the host's memory
        self._family: list[psutil.Process] = []
        self.pid = 0
        self.pids: set[int] = set()
        self.held: dict[str, int] = {}
        self.private = 0  # of its RAM, what the system doesn't count as free
        self.assumed: Memory = {}  # what it counts for at least, where nothing can be measured
        self.is_disturbed = False  # another model has started or stopped since
        self.is_in_doubt = False  # what it holds may include another program's memory
        self.overflowed: list[str] = []  # the GPUs that its load has filled, so it may need more

    def _gpus(self, pids: Collection[int] = ()) -> list[Device]:
        return read_gpus(pids) if self._has_gpus else []

    def look(self, *, quickly: bool) -> tuple[list[Device], Resident]:
        """A swap looks `quickly`, at known processes: finding new ones means reading them all."""
        if self.pid and not (quickly and self.held):
            self._family = family_of(self.pid)
            self.pids |= {process.pid for process in self._family}
        resident = held_by(self._family)
        gpus = self._gpus(self.pids)
        by_change = self._by_change or {}
        sizes = (
            gpu.held_by(self.pids) or by_change.get(gpu.name, 0) for gpu in gpus if gpu.is_unified
        )
        self._in_unified = sum(sizes)
        self._note_private(resident.taken + (by_change.get(HOST) or self._in_unified))
        return gpus, resident

    def look_at_ram(self) -> None:
        """It leaves a card's driver alone, as this is done every second."""
        if self._has_unified or not self.held:
            self.look(quickly=True)
        else:
            elsewhere = (self._by_change or {}).get(HOST, 0)
            self._note_private(held_by(self._family).taken + elsewhere)

    def _note_private(self, seen: int) -> None:
        self.private = max(seen, self.assumed.get(HOST, 0))

    @property
    def is_seen_on_gpu(self) -> bool:
        """Whether a driver has shown some of its memory, at the latest sample."""
        return any(device != HOST for device in self._gpus_used)

    def note_parking(self) -> None:
        """From here on, what can't be attributed follows each device's change."""
        self._awake = dict(self._by_change or {}), self._uses(self._gpus(self.pids))

    @property
    def is_parked(self) -> bool:
        return self._awake is not None

    def note_waking(self) -> None:
        if self._awake:
            self._by_change = self._awake[0]
            self._awake = None
        self.is_disturbed = True

    def _uses(self, gpus: list[Device]) -> dict[str, int]:
        return {HOST: host.in_use(), **{g.name: g.not_held_by_others(self.pids) for g in gpus}}

    def sample_parked(self) -> dict[str, int]:
        """What the parked server holds. That can be told only until another model starts."""
        assert self._awake
        held, before = self._awake
        now = self._uses(self._gpus(self.pids))
        changes = {device: now.get(device, 0) - before.get(device, 0) for device in held}
        self._by_change = {device: max(0, held[device] + n) for device, n in changes.items()}
        return self.sample(None, quickly=False)

    def sample(self, port: int | None, *, quickly: bool) -> dict[str, int]:
        """`port` is where the server listens, if that may be outside our process tree."""
        gpus, resident = self.look(quickly=quickly)
        if self._by_change is None:
            self._by_change = self._changes(gpus, port)
            gpus, resident = self.look(quickly=True)
            self.overflowed = [gpu.name for gpu in gpus if self._may_have_overflowed(gpu)]
        held = dict(self._by_change)
        for gpu in gpus:
            if (own := gpu.held_by(self.pids)) is not None:
                held[gpu.name] = own
            elif gpu.name in held and not (
                self.is_disturbed or self.is_parked
            ):  # it may have grown
                grown = self._change(gpu) - held[gpu.name]
                held[gpu.name] += (
                    grown if 0 < grown <= max(LIKELY_GROWTH, held[gpu.name] // 5) else 0
                )
            most_of_it = held.get(gpu.name, 0) * 9 // 10
            self._freed_at[gpu.name] = gpu.not_held_by_others(self.pids) - most_of_it
        self._gpus_used = set(held)
        for gpu in (gpu for gpu in gpus if gpu.is_unified):
            held.pop(gpu.name, None)
        held = larger(held, self.assumed)
        on_gpu = any(name != HOST for name in held)
        held[HOST] = max(held.get(HOST, 0), self._ram(resident, on_gpu))
        self.held = held
        return held

    def _may_have_overflowed(self, gpu: Device) -> bool:
        """A full card's use hardly changes, so a new process there tells too."""
        has_come = self._change(gpu) > NOISE or not self.pids.isdisjoint(gpu.processes)
        return has_come and gpu.may_have_overflowed

    def _change(self, gpu: Device) -> int:
        return gpu.not_held_by_others(self.pids) - self._before.get(gpu.name, 0)

    def _changes(self, gpus: list[Device], port: int | None) -> dict[str, int]:
        """How much each device's use has grown, where it can't say what is ours."""
        expected = self.estimate.memory if self.estimate else None
        is_attributed = any(gpu.held_by(self.pids) is not None for gpu in gpus)
        may_use_gpu = expected is None or len(expected) > 1
        suspects = [gpu for gpu in gpus if not is_attributed and (may_use_gpu or gpu.is_unified)]
        if self.is_disturbed and expected:
            return {gpu.name: expected[gpu.name] for gpu in suspects if gpu.name in expected}
        # Across a container's wall a process has another id, but it is the one that has appeared.
        appeared = [gpu.processes.keys() - self._pids_before - self.pids for gpu in suspects]
        self._adopted = set().union(*appeared)
        self.is_in_doubt = any(len(n) > 1 for n in appeared)
        self.pids |= self._adopted
        changes = {g.name: self._change(g) for g in suspects if g.held_by(self.pids) is None}
        if port is not None and not is_listening_in(self._family, port):
            changes[HOST] = host.in_use() - self._host_before
        return {device: size for device, size in changes.items() if size > NOISE}

    def _ram(self, resident: Resident, on_gpu: bool) -> int:
        private = resident.private + self._in_unified
        if self.estimate is None or self.is_parked or (not on_gpu and len(self.estimate.parts) > 1):
            return private + resident.mapped
        # Mapped pages of weights that went to a GPU are only cache. Those that have not been read
        # yet will be, and on unified memory the GPU's buffers may not show at all.
        parts = self.estimate.parts[HOST]
        left = max(0, parts.weights - self._in_unified) + NOISE
        mapped = min(resident.mapped, left) if on_gpu or self._in_unified else resident.mapped
        return max(private + mapped, parts.weights + parts.cache)

    def unreleased(self) -> list[str]:
        """The GPUs that have not yet got back the memory of the process, which has exited."""
        gpus = self._gpus(self.pids)
        if self.is_in_doubt and self._adopted - {pid for gpu in gpus for pid in gpu.processes}:
            return []  # the one that has gone was ours
        return [gpu.name for gpu in gpus if self._still_holds(gpu)]

    def _still_holds(self, gpu: Device) -> bool:
        may_be_ours = gpu.name in self._gpus_used or not (self.held or self.is_disturbed)
        limit = max(self._before.get(gpu.name, 0) + NOISE, self._freed_at.get(gpu.name, 0))
        is_above = gpu.not_held_by_others(self.pids) > limit
        return bool(gpu.held_by(self.pids)) or (may_be_ours and is_above)
