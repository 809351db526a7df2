"""NVIDIA GPUs, through NVML."""

import contextlib
import re
from functools import cache
from typing import Any

import pynvml

from swapper.system.devices import MIG, Device

_UNIFIED = re.compile(r"\b(GB10|Thor|Orin|Tegra)\b")


@cache
def has_driver() -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def read() -> list[Device]:
    with contextlib.suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount() if has_driver() else 0
        return [device for index in range(count) for device in _read_card(index)]
    return []


def versions() -> tuple[tuple[int, int] | None, tuple[tuple[int, int], ...]]:
    """The newest CUDA that the driver supports, and each card's compute capability."""
    with contextlib.suppress(pynvml.NVMLError):
        if count := pynvml.nvmlDeviceGetCount() if has_driver() else 0:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(count))
            capabilities = tuple(map(pynvml.nvmlDeviceGetCudaComputeCapability, cards))
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            return (major, rest // 10), capabilities
    return None, ()


def _read_card(index: int) -> list[Device]:
    """Nothing if it is lost, or not ours to see."""
    with contextlib.suppress(pynvml.NVMLError):
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        if instances := _mig_instances(card):
            return [_read(f"cuda{index}{MIG}{n}", part, index) for n, part in instances.items()]
        return [_read(f"cuda{index}", card, index)]
    return []


def _mig_instances(card: Any) -> dict[int, Any]:
    instances = {}
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(pynvml.NVMLError):  # there are gaps
                    instances[number] = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
    return instances


def _read(name: str, handle: Any, index: int) -> Device:
    """The card at this index, or a MIG instance of it."""
    processes: dict[int, int | None] = {}
    # Vulkan builds are graphics clients. A process in both lists has its whole use in each.
    for query in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    ):
        with contextlib.suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # old drivers
            processes |= {process.pid: process.usedGpuMemory for process in query(handle)}
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    if (memory := _own_memory(handle)) is None:
        used = sum(size or 0 for size in processes.values())
        return Device(name, 0, used, uuid, processes, is_unified=True)
    # Not `used`: whether that includes the driver's own reserve depends on the call's version.
    used = memory.total - memory.free
    return Device(name, memory.total, used, uuid, processes, overflows=_is_run_by_windows(index))


def _is_run_by_windows(index: int) -> bool:
    """Whether Windows manages the card's memory, as it does under WSL too."""
    with contextlib.suppress(pynvml.NVMLError):  # then the next sample asks again
        return bool(_driver_model(index) == pynvml.NVML_DRIVER_WDDM)
    return False


@cache
def _driver_model(index: int) -> int | None:
    """None on Linux. It changes only when the driver is loaded again."""
    # Every driver has this call. pynvml's newer name for it needs a recent one.
    ask = getattr(pynvml, "nvmlDeviceGetDriverModel_v1", pynvml.nvmlDeviceGetDriverModel)
    try:
        return int(ask(pynvml.nvmlDeviceGetHandleByIndex(index))[0])
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        return None


def _own_memory(handle: Any) -> Any:
    """None where it shares the host's. Drivers then give an error, zero, or all of RAM."""
    with contextlib.suppress(pynvml.NVMLError):
        if _UNIFIED.search(pynvml.nvmlDeviceGetName(handle)):
            return None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        return None
    return memory if memory.total else None
