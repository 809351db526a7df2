"""Which GPUs a server's variables let it see. Pure."""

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
    if (listed := env.get("GGML_VK_VISIBLE_DEVICES")) is not None:
        numbered = {str(index): gpu for index, gpu in enumerate(found)}
        return _listed(",".join(re.findall(r"\d+", listed)), numbered)
    return found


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
