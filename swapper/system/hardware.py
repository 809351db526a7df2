"""What decides which build of a program suits this machine. It blocks."""

import contextlib
import platform
from dataclasses import dataclass
from pathlib import Path

from swapper.system import amd, nvidia

_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64"}
_INTEL_DRIVERS = ("i915", "xe")


@dataclass(frozen=True)
class Hardware:
    system: str
    arch: str
    gpus: tuple[str, ...] = ()  # that a driver sees, as swapper names them
    cuda: tuple[int, int] | None = None  # the newest that the driver supports
    compute_capability: tuple[int, int] = (0, 0)  # of the oldest card


def read() -> Hardware:
    gpus = [device.name for device in (*nvidia.read(), *amd.read(()))]
    for driver in Path("/sys/class/drm").glob("renderD*/device/driver"):
        with contextlib.suppress(OSError):
            gpus += ["intel"] * (driver.readlink().name in _INTEL_DRIVERS)
    arch = _ARCHITECTURES.get(platform.machine(), platform.machine())
    cuda, compute_capability = nvidia.versions()
    return Hardware(platform.system(), arch, tuple(gpus), cuda, compute_capability)
