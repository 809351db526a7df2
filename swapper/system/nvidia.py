"""NVIDIA GPUs, through NVML."""

from functools import cache

import pynvml

from swapper.system.devices import Device


@cache
def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def read() -> list[Device]:
    if not _has_driver():
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    return [device for index in range(count) if (device := _read_one(index))]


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
        try:
            processes |= {process.pid: process.usedGpuMemory for process in query(handle)}
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second: an old driver
            continue
    # Not `used`: whether that includes the driver's own reserve depends on the call's version.
    return Device(f"cuda{index}", memory.total, memory.total - memory.free, uuid, processes)
