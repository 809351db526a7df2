"""With this folder on PYTHONPATH, the real pynvml calls these functions for libnvidia-ml's.

They follow nvml.h: structures filled through pointers, return codes, a first call that only counts
the processes, and NVML_VALUE_NOT_AVAILABLE where the driver can't attribute memory.
"""

import ctypes
from ctypes import POINTER, c_uint, c_void_p
from types import SimpleNamespace

import fake_gpus
import pynvml

MIB = 1 << 20
DRIVER_RESERVE = 100 * MIB
NOT_AVAILABLE = 2**64 - 1
MIG_CARD = 100  # under MIG the fake GPUs are the instances of this one card
library = pynvml.nvmlLib = SimpleNamespace()


def exported(*parameters):
    def export(function):
        setattr(library, function.__name__, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function))

    return export


@exported(c_uint)
def nvmlInitWithFlags(flags):
    return pynvml.NVML_SUCCESS


@exported(POINTER(c_uint))
def nvmlDeviceGetCount_v2(count):
    count[0] = 1 if fake_gpus.settings().get("mig") else len(fake_gpus.settings()["totals"])
    return pynvml.NVML_SUCCESS


@exported(POINTER(ctypes.c_int))
def nvmlSystemGetCudaDriverVersion(version):
    version[0] = fake_gpus.settings().get("cuda", 12040)
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(ctypes.c_int), POINTER(ctypes.c_int))
def nvmlDeviceGetCudaComputeCapability(handle, major, minor):
    major[0], minor[0] = fake_gpus.settings().get("capability", (8, 6))
    return pynvml.NVML_SUCCESS


@exported(c_uint, c_void_p)
def nvmlDeviceGetHandleByIndex_v2(index, handle):
    c_void_p.from_address(handle).value = MIG_CARD if fake_gpus.settings().get("mig") else index + 1
    return pynvml.NVML_SUCCESS


@exported(c_void_p, c_void_p, c_uint)
def nvmlDeviceGetUUID(handle, text, length):
    kind = b"MIG" if fake_gpus.settings().get("mig") else b"GPU"
    ctypes.memmove(text, b"%s-%d0000000-fake\0" % (kind, handle - 1), 18)
    return pynvml.NVML_SUCCESS


@exported(c_void_p, c_void_p, c_uint)
def nvmlDeviceGetName(handle, text, length):
    name = fake_gpus.settings().get("name", "NVIDIA GeForce RTX 3090").encode() + b"\0"
    ctypes.memmove(text, name, len(name))
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(c_uint), POINTER(c_uint))
def nvmlDeviceGetMigMode(handle, current, pending):
    if not fake_gpus.settings().get("mig"):
        return pynvml.NVML_ERROR_NOT_SUPPORTED
    current[0] = pending[0] = pynvml.NVML_DEVICE_MIG_ENABLE
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(c_uint), POINTER(c_uint))
def nvmlDeviceGetDriverModel(handle, current, pending):
    if not fake_gpus.settings().get("windows"):
        return pynvml.NVML_ERROR_NOT_SUPPORTED
    current[0] = pending[0] = pynvml.NVML_DRIVER_WDDM
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(c_uint))
def nvmlDeviceGetMaxMigDeviceCount(handle, count):
    count[0] = 7
    return pynvml.NVML_SUCCESS


@exported(c_void_p, c_uint, c_void_p)
def nvmlDeviceGetMigDeviceHandleByIndex(card, index, handle):
    if index >= len(fake_gpus.settings()["totals"]):
        return pynvml.NVML_ERROR_NOT_FOUND
    c_void_p.from_address(handle).value = index + 1
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(pynvml.c_nvmlMemory_t))
def nvmlDeviceGetMemoryInfo(handle, memory):
    if fake_gpus.settings()["attribution"] == "unified":
        return pynvml.NVML_ERROR_NOT_SUPPORTED
    if handle == MIG_CARD:
        return pynvml.NVML_ERROR_NO_PERMISSION
    reported = fake_gpus.settings().get("reported", fake_gpus.settings()["totals"][handle - 1])
    memory[0].total = reported * MIB
    memory[0].used = DRIVER_RESERVE + sum(fake_gpus.allocations(handle - 1).values()) * MIB
    memory[0].free = max(0, memory[0].total - memory[0].used)
    return pynvml.NVML_SUCCESS


@exported(c_void_p, POINTER(c_uint), POINTER(pynvml.c_nvmlProcessInfo_v3_t))
def nvmlDeviceGetComputeRunningProcesses_v3(handle, count, infos):
    attribution = fake_gpus.settings()["attribution"]
    if attribution == "no permission":
        return pynvml.NVML_ERROR_NO_PERMISSION
    allocations = fake_gpus.allocations(handle - 1).items()
    living = [(pid, size) for pid, size in allocations if fake_gpus.is_alive(pid)]
    room, count[0] = count[0], len(living)
    if room < len(living):
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
    for index, (pid, size) in enumerate(living):
        infos[index].pid = pid + 5_000_000 * (attribution == "host pids")
        infos[index].usedGpuMemory = NOT_AVAILABLE if attribution == "not available" else size * MIB
    return pynvml.NVML_SUCCESS
