"""What decides which build of a program suits this machine. It blocks."""

import platform
import sys
from dataclasses import dataclass

from swapper.system import amd, drm, macos, nvidia
from swapper.system.storage import stamps

if sys.platform == "win32":
    from swapper.system.windows import gpus as native
else:
    from swapper.system.posix import gpus as native

METAL = "metal"
SILENT_NVIDIA = "nvidia"  # a card whose driver is loaded, though its library does not answer
_ARCHITECTURES = {"x86_64": "x64", "AMD64": "x64", "aarch64": "arm64", "ARM64": "arm64"}
Version = tuple[int, ...]


@dataclass(frozen=True)
class Hardware:
    system: str
    arch: str
    gpus: tuple[str, ...] = ()  # that a driver sees, as swapper names them
    cuda: Version | None = None  # the newest that the driver supports
    compute_capabilities: tuple[Version, ...] = ()  # of NVIDIA's cards
    has_rocm: bool = False  # its libraries are installed

    @property
    def has_fast_gpu(self) -> bool:
        """An integrated Intel GPU is often no faster than the CPU."""
        return any(gpu != drm.INTEL_INTEGRATED for gpu in self.gpus)


def read() -> Hardware:
    gpus = [device.name for device in (*nvidia.read(), *amd.read(()))]
    gpus += [node.name for node in unmeasured_nodes()]
    arch = _ARCHITECTURES.get(platform.machine(), platform.machine())
    if macos.is_apple_silicon():
        gpus.append(METAL)
        arch = "arm64"
    cuda, compute_capabilities = nvidia.versions()
    has_rocm = native.has_rocm()
    return Hardware(platform.system(), arch, tuple(gpus), cuda, compute_capabilities, has_rocm)


def unmeasured_nodes() -> list[drm.Node]:
    """The GPUs whose memory no driver tells swapper, other than Apple's."""
    nodes = native.nodes()
    return [node for node in nodes if node.name != SILENT_NVIDIA or not nvidia.has_driver()]


def drivers() -> tuple[object, ...]:
    """It changes when a GPU or a driver does, or this user's access to one."""
    return (
        stamps(native.DRIVER_FILES),
        [(node.name, node.model) for node in native.nodes()],
        list(map(str, drm.closed_files())),
    )


def why_gpu_is_closed() -> str | None:
    """Why this user can't use a GPU that is there, if so."""
    return native.why_closed()
