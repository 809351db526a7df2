"""Which devices a command puts its layers on. Pure."""

import re
from collections.abc import Sequence

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system.devices import MIG, Device, all_gpus_of

_VISIBILITY = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),  # the second counts within the first
}


def visible_gpus(command: Flags, devices: Sequence[Device]) -> list[Device]:
    """In the order in which the server numbers them, with those that share the host's memory."""
    visible, everything = [], sorted(all_gpus_of(devices), key=_place)
    for family, variables in _VISIBILITY.items():
        gpus = [gpu for gpu in everything if gpu.name.startswith(family)]
        numbered = {gpu.name.removeprefix(family): gpu for gpu in gpus}
        for gpu in gpus:  # a card's number leads to its first MIG instance
            numbered.setdefault(str(_place(gpu)[0]), gpu)
        for variable in (name for name in variables if name in command.env):
            gpus = _listed(command.env[variable], numbered)
            numbered = {str(index): gpu for index, gpu in enumerate(gpus)}
        visible += [gpu for gpu in gpus if MIG in gpu.name][:1] or gpus  # CUDA takes only one
    if (listed := command.env.get("GGML_VK_VISIBLE_DEVICES")) is not None:
        numbered = {str(index): gpu for index, gpu in enumerate(visible)}
        return _listed(",".join(re.findall(r"\d+", listed)), numbered)
    return visible


def _place(gpu: Device) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", gpu.name)]


def _listed(text: str, numbered: dict[str, Device]) -> list[Device]:
    """Numbers or UUID prefixes, up to the first that is neither."""
    chosen = []
    for entry in map(str.strip, text.split(",")):
        by_uuid = (gpu for gpu in numbered.values() if entry and gpu.uuid.startswith(entry))
        if (gpu := numbered.get(entry) or next(by_uuid, None)) is None:
            break
        chosen.append(gpu)
    return chosen


def named_gpu(name: str, visible: Sequence[Device]) -> Device | None:
    """The GPU that llama.cpp calls CUDA1, ROCm0 or Vulkan0, unless its memory is the host's."""
    match = re.fullmatch(r"(?:cuda|rocm|vulkan)(\d{1,3})", name.strip().lower())
    gpu = visible[int(match[1])] if match and int(match[1]) < len(visible) else None
    return None if gpu is None or gpu.is_unified else gpu


def gpu_layers(command: Flags) -> int | None:
    """None where all of them go, or as many as fit."""
    layers = command.number(flags.GPU_LAYERS)
    return layers if layers is not None and layers >= 0 else None


def shares(command: Flags, devices: Sequence[Device]) -> dict[str, float]:
    """Each GPU's share of the offloaded layers. Empty if all stays on the CPU."""
    gpus = visible_gpus(command, devices)
    if (names := command.value(flags.DEVICE)) is not None:
        gpus = [gpu for name in names.split(",") if (gpu := named_gpu(name, gpus))]
    gpus = [gpu for gpu in gpus if not gpu.is_unified]  # llama.cpp takes one only if it must
    if not gpus or gpu_layers(command) == 0:
        return {}
    if command.value(flags.SPLIT_MODE) == "none":
        return {gpus[min(max(command.number(flags.MAIN_GPU) or 0, 0), len(gpus) - 1)].name: 1.0}
    parts = list(map(float, re.findall(r"\d*\.?\d+", command.value(flags.TENSOR_SPLIT) or "")))
    parts = parts[: len(gpus)] if any(parts[: len(gpus)]) else [gpu.total for gpu in gpus]
    return {gpu.name: part / sum(parts) for gpu, part in zip(gpus, parts, strict=False) if part}
