"""From the config's `budget` and the devices to bytes per device. Pure."""

from collections.abc import Mapping, Sequence
from typing import Literal

from swapper.config.units import GIB
from swapper.system.devices import HOST, Device, Memory, gpus_of

Size = int | Literal["auto"]
Setting = Size | Mapping[str, Size] | None


def capacity(device: Device) -> int:
    """Its memory less a reserve."""
    if device.name == HOST:
        return device.total - min(max(GIB, device.total // 10), device.total // 4)
    return _less_margin(device.total)


def _less_margin(gpu_memory: int) -> int:
    """llama-server keeps that margin too."""
    return gpu_memory - min(GIB, gpu_memory // 10)


def _automatic(device: Device, foreign: int) -> int:
    """Other programs' memory need not lie within Metal's working set."""
    left = max(0, capacity(device) - foreign)
    if device.working_set is None:
        return left
    return min(left, _less_margin(device.working_set))


def resolve(setting: Setting, devices: Sequence[Device], foreign: Memory) -> dict[str, int] | None:
    """`foreign` is what other programs hold. A device that the result leaves out has no limit."""
    if setting is None:
        return None
    auto = {d.name: _automatic(d, foreign.get(d.name, 0)) for d in devices}
    if isinstance(setting, Mapping):
        sizes = {name.lower(): size for name, size in setting.items()}
        known = {name: size for name, size in sizes.items() if size != "auto" or name in auto}
        return {name: auto[name] if size == "auto" else size for name, size in known.items()}
    if setting == "auto":
        return auto
    gpus = gpus_of(devices)
    if len(gpus) > 1:
        return {gpu.name: min(setting, capacity(gpu)) for gpu in gpus}
    return {gpus[0].name if gpus else HOST: setting}
