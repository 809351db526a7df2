"""Measuring one running model. Every method blocks, so call it in a thread."""

import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import psutil

from swapper.config.units import MIB
from swapper.engines.estimator import Estimate
from swapper.system import amd, host, nvidia
from swapper.system.devices import HOST, Device
from swapper.system.ports import is_listening_in
from swapper.system.process import family_of

NOISE = 64 * MIB  # other programs change a device's use by about this much


def read_devices(pids: Collection[int] = ()) -> list[Device]:
    return [*read_gpus(pids), host.read()]


def read_gpus(pids: Collection[int] = ()) -> list[Device]:
    return [*nvidia.read(), *amd.read(pids)]


class _Resident(NamedTuple):
    private: int
    mapped: int


def _resident(processes: Sequence[psutil.Process]) -> _Resident:
    private = mapped = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            shared = getattr(info, "shared", 0)  # not on macOS
            private, mapped = private + info.rss - shared, mapped + shared
    return _Resident(private, mapped)


class Meter:
    """Made before the process starts, as some use can be told only from a device's change."""

    def __init__(self, estimate: Estimate | None, has_gpus: bool) -> None:
        self.estimate, self._has_gpus = estimate, has_gpus
        gpus = self._gpus()
        self._before = {gpu.name: gpu.not_held_by_others(()) for gpu in gpus}
        self._pids_before = {pid for gpu in gpus for pid in gpu.processes}
        self._host_before = host.in_use()
        self._freed_at: dict[str, int] = {}  # by GPU: the use at which our share is back
        self._by_change: dict[str, int] | None = None
        self._family: list[psutil.Process] = []
        self.pid = 0
        self.pids: set[int] = set()
        self.held: dict[str, int] = {}
        self.private = 0  # of its RAM, what the system doesn't count as free
        self.is_disturbed = False  # another model has started or stopped since

    def _gpus(self, pids: Collection[int] = ()) -> list[Device]:
        return read_gpus(pids) if self._has_gpus else []

    def look(self, *, quickly: bool) -> tuple[list[Device], _Resident]:
        """A swap looks `quickly`, at known processes: finding new ones means reading them all."""
        if self.pid and not (quickly and self.held):
            self._family = family_of(self.pid)
            self.pids |= {process.pid for process in self._family}
        resident = _resident(self._family)
        self.private = resident.private + (self._by_change or {}).get(HOST, 0)
        return self._gpus(self.pids), resident

    def sample(self, port: int | None, *, quickly: bool) -> dict[str, int]:
        """`port` is where the server listens, if that may be outside our process tree."""
        gpus, resident = self.look(quickly=quickly)
        if self._by_change is None:
            self._by_change = self._changes(gpus, port)
        held = dict(self._by_change)
        for gpu in gpus:
            if (own := gpu.held_by(self.pids)) is not None:
                held[gpu.name] = own
            elif gpu.name in held and not self.is_disturbed:  # it may have grown
                held[gpu.name] = max(held[gpu.name], self._change(gpu))
            most_of_it = held.get(gpu.name, 0) * 9 // 10
            self._freed_at[gpu.name] = gpu.not_held_by_others(self.pids) - most_of_it
        on_gpu = any(name != HOST for name in held)
        held[HOST] = max(held.get(HOST, 0), self._ram(resident, on_gpu))
        self.held = held
        return held

    def _change(self, gpu: Device) -> int:
        return gpu.not_held_by_others(self.pids) - self._before.get(gpu.name, 0)

    def _changes(self, gpus: list[Device], port: int | None) -> dict[str, int]:
        """For devices that can't say what is ours."""
        expected = self.estimate.memory if self.estimate else None
        is_attributed = any(gpu.held_by(self.pids) is not None for gpu in gpus)
        suspects = gpus if not is_attributed and (expected is None or len(expected) > 1) else []
        if self.is_disturbed and expected:
            return {gpu.name: expected[gpu.name] for gpu in suspects if gpu.name in expected}
        # Across a container's wall a process has another id, but it is the one that has appeared.
        self.pids |= {pid for gpu in suspects for pid in gpu.processes} - self._pids_before
        changes = {g.name: self._change(g) for g in suspects if g.held_by(self.pids) is None}
        if port is not None and not is_listening_in(self._family, port):
            changes[HOST] = host.in_use() - self._host_before
        return {device: size for device, size in changes.items() if size > NOISE}

    def _ram(self, resident: _Resident, on_gpu: bool) -> int:
        if self.estimate is None or (not on_gpu and len(self.estimate.parts) > 1):
            return resident.private + resident.mapped
        # Mapped pages of weights that went to a GPU are only cache. Those that have not been read
        # yet will be, and on unified memory the process is not charged for the GPU's buffers.
        parts = self.estimate.parts[HOST]
        mapped = min(resident.mapped, parts.weights + NOISE) if on_gpu else resident.mapped
        return max(resident.private + mapped, parts.weights + parts.cache)

    def unreleased(self) -> list[str]:
        """The GPUs that have not yet got back the memory of the process, which has exited."""
        return [gpu.name for gpu in self._gpus(self.pids) if self._still_holds(gpu)]

    def _still_holds(self, gpu: Device) -> bool:
        may_be_ours = gpu.name in self.held or not (self.held or self.is_disturbed)
        limit = max(self._before.get(gpu.name, 0) + NOISE, self._freed_at.get(gpu.name, 0))
        is_above = gpu.not_held_by_others(self.pids) > limit
        return bool(gpu.held_by(self.pids)) or (may_be_ours and is_above)
