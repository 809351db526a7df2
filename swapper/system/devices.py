"""The memory of this machine, device by device. Reading it blocks, so do that in a thread."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from swapper.config.units import MIB

HOST = "host"
MIG = "-mig"  # as in cuda0-mig1
Memory = Mapping[str, int]  # bytes by device


@dataclass(frozen=True)
class Device:
    name: str  # host, cuda0, rocm0, vulkan0
    total: int  # of a unified GPU: what is set aside for it, beyond the RAM that the system sees
    used: int
    uuid: str = ""
    # Bytes by process id. A process may be missing, or None, where the driver can't tell: on
    # Windows and WSL, under MIG, and from inside a container.
    processes: dict[int, int | None] = field(default_factory=dict)
    is_unified: bool = False  # a GPU whose memory is the host's, and is counted there
    integrated: tuple["Device", ...] = ()  # of the host: its unified GPUs
    is_measured: bool = True  # else only llama.cpp sees this GPU, and nothing tells its use
    place: int | None = None  # of a GPU: in llama.cpp's list, if that has been asked for
    working_set: int | None = None  # of a Mac's RAM: the most that Metal uses well
    overflows: bool = False  # its driver moves what doesn't fit to RAM, where Linux's would fail

    @property
    def may_have_overflowed(self) -> bool:
        """Such a driver begins before the last byte is taken. A budget leaves twice this free."""
        return self.overflows and self.total - self.used < min(512 * MIB, self.total // 20)

    def held_by(self, pids: Collection[int]) -> int | None:
        sizes = [size for pid, size in self.processes.items() if pid in pids and size is not None]
        return sum(sizes) if sizes else None

    def not_held_by_others(self, pids: Collection[int]) -> int:
        """What these processes hold, with all that is charged to nobody."""
        return self.used - sum(size or 0 for pid, size in self.processes.items() if pid not in pids)


@dataclass(frozen=True)
class Unmeasured:
    """What llama.cpp says of a machine that has a GPU whose driver tells swapper nothing."""

    gpus: tuple[Device, ...] = ()
    places: Mapping[str, int] = field(default_factory=dict)  # of all GPUs that it lists
    working_set: int | None = None
    has_fast_gpu: bool = False  # among those of that kind, whether or not llama.cpp sees it


def gpus_of(devices: Collection[Device]) -> list[Device]:
    """Those with memory of their own."""
    return [device for device in devices if device.name != HOST]


def all_gpus_of(devices: Collection[Device]) -> list[Device]:
    return [*gpus_of(devices), *(gpu for device in devices for gpu in device.integrated)]


def measured_gpus_of(devices: Collection[Device]) -> list[Device]:
    return [gpu for gpu in all_gpus_of(devices) if gpu.is_measured]


def larger(one: Memory, other: Memory) -> dict[str, int]:
    return {device: max(one.get(device, 0), other.get(device, 0)) for device in {**one, **other}}
