"""Saying that a model doesn't fit."""

import os
from collections.abc import Iterable, Iterator, Sequence

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines.estimator import fits
from swapper.memory import needs
from swapper.memory.accountant import Accountant
from swapper.system.devices import MIG, Device, Memory, gpus_of

_ORDER = "CUDA_DEVICE_ORDER"


def shortfall(need: Memory, budget: Memory, foreign: Memory, resident: Memory | None = None) -> str:
    """What it needs and what there is, on each device where that is too little."""
    parts = []
    for device, size in sorted(need.items()):
        held = (resident or {}).get(device, 0)
        if device in budget and size + held > budget[device]:
            text = f"it needs {format_size(size)} on {device}"
            text += f", where the budget is {format_size(budget[device])}"
            if device in foreign:
                text += f" as other programs hold {format_size(foreign[device])}"
            text += f", and resident models hold {format_size(held)} of that" if held else ""
            parts.append(text)
    return "; ".join(parts)


def order_warnings(models: Iterable[Model], devices: Sequence[Device]) -> Iterator[str]:
    """Setting the order for them would move commands that work to another GPU."""
    cards = [gpu for gpu in gpus_of(devices) if gpu.name.startswith("cuda") and MIG not in gpu.name]
    if len({gpu.total for gpu in cards}) < 2 or os.environ.get(_ORDER) == "PCI_BUS_ID":
        return
    if names := [model.id for model in models if dict(model.env).get(_ORDER) != "PCI_BUS_ID"]:
        yield (
            "The GPUs differ, and CUDA may number them otherwise than nvidia-smi does, so "
            f'"{names[0]}" can be counted on the wrong one until it has run. Set '
            f"{_ORDER}=PCI_BUS_ID, and check the GPU numbers in your commands."
        )


def fit_warnings(models: Iterable[Model], accountant: Accountant) -> Iterator[str]:
    budget = accountant.budget or {}
    for model in models:
        cause = shortfall(accountant.need(model).memory or {}, budget, accountant.taken)
        if cause and not model.cpu_fallback:
            advice = accountant.advice(model, budget)
            yield f'Model "{model.id}" will not fit: {cause}. {advice}'.strip()


def spill_notes(models: Iterable[Model], accountant: Accountant) -> Iterator[str]:
    """For each model that can run only with a part of it in RAM, what that part is."""
    for model in models:
        fit = needs.own_fit(accountant.figures.get(model.id), accountant.room_for(model))
        need = accountant.need(model).memory or {}
        if fit and fit.spill and fits(need, accountant.budget or {}):
            yield f"{model.id}: {fit.describe_spill()}."


def describe_overflow(gpus: Sequence[str]) -> str:
    """It completes the words "runs degraded:". Empty if there are no such GPUs."""
    if not gpus:
        return ""
    cause = f"it has filled {' and '.join(gpus)}, so the driver may have moved a part of it to RAM"
    return f"{cause}. If it is slow, give it a shorter context, or close other programs"
