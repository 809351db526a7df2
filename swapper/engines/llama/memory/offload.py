"""Which devices a command puts its layers on. Pure."""

import re
from collections.abc import Sequence

from swapper.engines import visibility
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system.devices import Device


def visible_gpus(command: Flags, devices: Sequence[Device]) -> list[Device]:
    """The GPUs that llama-server sees, in the order in which it numbers them."""
    return visibility.visible(command.env, devices)


def named_gpu(name: str, visible: Sequence[Device]) -> Device | None:
    """The GPU that llama.cpp calls CUDA1, ROCm0 or Vulkan0, unless its memory is the host's."""
    gpu = visibility.named(name, visible)
    return None if gpu is None or gpu.is_unified else gpu


def gpu_layers(command: Flags) -> int | None:
    """The layers that the command offloads. None where all of them go, or as many as fit."""
    layers = command.number(flags.GPU_LAYERS)
    return layers if layers is not None and layers >= 0 else None


def chosen_gpus(command: Flags, devices: Sequence[Device]) -> list[Device]:
    """The GPUs that the model may use, in the order of the flags that have a value for each."""
    gpus = visible_gpus(command, devices)
    if (names := command.value(flags.DEVICE)) is not None:
        gpus = [gpu for name in names.split(",") if (gpu := named_gpu(name, gpus))]
    gpus = [gpu for gpu in gpus if not gpu.is_unified]  # llama.cpp takes one only if it must
    if gpus and command.value(flags.SPLIT_MODE) == "none":
        return [gpus[min(max(command.number(flags.MAIN_GPU) or 0, 0), len(gpus) - 1)]]
    return gpus


def shares(command: Flags, devices: Sequence[Device]) -> dict[str, float]:
    """Each GPU's share of the offloaded layers. Empty if all stays on the CPU."""
    gpus = chosen_gpus(command, devices)
    if not gpus or gpu_layers(command) == 0:
        return {}
    parts = list(map(float, re.findall(r"\d*\.?\d+", command.value(flags.TENSOR_SPLIT) or "")))
    parts = parts[: len(gpus)] if any(parts[: len(gpus)]) else [gpu.total for gpu in gpus]
    return {gpu.name: part / sum(parts) for gpu, part in zip(gpus, parts, strict=False) if part}
