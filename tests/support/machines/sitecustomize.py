"""With this folder on PYTHONPATH, swapper is on the machine that these variables describe.

FAKE_SYSFS  a folder in place of /sys
FAKE_MAC    JSON: a Mac's `machine`, its kernel's numbers in `sysctl`, and its `memory` in bytes
FAKE_GPUS   see the folder nvml
"""

import ctypes
import json
import os
import platform
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import truststore  # noqa: F401 - as it is imported, it loads the libraries of the real system


def move_sysfs(folder):
    glob = Path.glob

    def moved_glob(path, pattern):
        is_in_sysfs = path.is_relative_to("/sys/class/drm")
        return glob(folder / path.relative_to("/sys") if is_in_sysfs else path, pattern)

    Path.glob = moved_glob


def become_a_mac(machine, sysctl, memory):
    size_type = ctypes.c_size_t
    pointer = ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, pointer, pointer, pointer, size_type)
    def sysctlbyname(name, value, size, new, new_size):
        """XNU declares all that swapper reads as integers of four bytes."""
        if name.decode() not in sysctl or size_type.from_address(size).value < 4:
            return -1
        ctypes.c_uint32.from_address(value).value = sysctl[name.decode()]
        size_type.from_address(size).value = 4
        return 0

    available = memory["inactive"] + memory["free"]  # as psutil's _psosx.py has it
    psutil.virtual_memory = lambda: SimpleNamespace(available=available, **memory)
    platform.system = lambda: "Darwin"
    platform.machine = lambda: machine
    ctypes.CDLL.sysctlbyname = sysctlbyname


move_sysfs(Path(os.environ.get("FAKE_SYSFS", os.devnull)))
if "FAKE_MAC" in os.environ:
    become_a_mac(**json.loads(os.environ["FAKE_MAC"]))
else:
    platform.system = lambda: "Linux"
    platform.machine = lambda: "x86_64"
if "FAKE_GPUS" in os.environ:
    nvml = Path(__file__).parents[1] / "nvml"
    sys.path.append(str(nvml))
    runpy.run_path(str(nvml / "sitecustomize.py"))
