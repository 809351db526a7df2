"""NVIDIA GPUs, through NVML."""

import contextlib
from functools import cache

import pynvml

from swapper.system.devices import Device


@cache
def _has_driver() -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def read() -> list[Device]:
    with contextlib.suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount() if _has_driver() else 0
        return [device for index in range(count) if (device := _read_one(index))]
    return []


def _read_one(index: int) -> Device | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError:  # lost, not ours to see, or sharing the host's RAM as GB10 does
        return None
    processes: dict[int, int | None] = {}
    # Vulkan builds are graphics clients. A process in both lists has its whole use in each.
    for query in (
        pynvml.nvmlDeviceGetComputeRunningProcesses,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
    ):
        with contextlib.suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # old drivers
            processes |= {process.pid: process.usedGpuMemory for process in query(handle)}
    # Not `used`: whether that includes the driver's own reserve depends on the call's version.
    return Device(f"cuda{index}", memory.total, memory.total - memory.free, uuid, processes)
