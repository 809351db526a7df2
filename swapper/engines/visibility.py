"""Which GPUs a server's variables let it see. Pure."""

import math
import re
from collections.abc import Mapping, Sequence

from swapper.system.devices import MIG, Device, all_gpus_of

_VISIBILITY = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),  # the second counts within the first
}


def visible(env: Mapping[str, str], devices: Sequence[Device]) -> list[Device]:
    """The GPUs in the order in which a server numbers them, with those that share the RAM."""
    found = []
    everything = sorted(all_gpus_of(devices), key=_place)
    for family, variables in _VISIBILITY.items():
        gpus = [gpu for gpu in everything if gpu.name.startswith(family)]
        numbered = {gpu.name.removeprefix(family): gpu for gpu in gpus}
        for gpu in gpus:  # a card's number leads to its first MIG instance
            numbered.setdefault(str(_place(gpu)[0]), gpu)
        for variable in (name for name in variables if name in env):
            gpus = _listed(env[variable], numbered)
            numbered = {str(index): gpu for index, gpu in enumerate(gpus)}
        found += [gpu for gpu in gpus if MIG in gpu.name][:1] or gpus  # CUDA takes only one
    found += [gpu for gpu in everything if not gpu.name.startswith(tuple(_VISIBILITY))]
    if any(not gpu.is_measured for gpu in found):  # Vulkan numbers all makers' together
        found.sort(key=lambda gpu: math.inf if gpu.place is None else gpu.place)
    if (listed := env.get("GGML_VK_VISIBLE_DEVICES")) is not None:
        numbered = {str(index): gpu for index, gpu in enumerate(found)}
        return _listed(",".join(re.findall(r"\d+", listed)), numbered)
    return found


def named(name: str, gpus: Sequence[Device]) -> Device | None:
    """Of the visible GPUs, the one that llama.cpp calls CUDA1, ROCm0, Vulkan0, SYCL0 or MTL0."""
    match = re.fullmatch(r"(cuda|rocm|vulkan|sycl|mtl)(\d{1,3})", name.strip().lower())
    if match is None:
        return None
    if match[1] in _VISIBILITY:  # these number only their own maker's
        gpus = [gpu for gpu in gpus if gpu.name.startswith(match[1])]
    number = int(match[2])
    return gpus[number] if number < len(gpus) else None


def _place(gpu: Device) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", gpu.name)]


def _listed(text: str, numbered: dict[str, Device]) -> list[Device]:
    """The GPUs that a list names by number or UUID prefix, up to an entry that is neither."""
    chosen = []
    for entry in map(str.strip, text.split(",")):
        by_uuid = (gpu for gpu in numbered.values() if entry and gpu.uuid.startswith(entry))
        if (gpu := numbered.get(entry) or next(by_uuid, None)) is None:
            break
        chosen.append(gpu)
    return chosen
