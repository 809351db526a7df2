"""What a running model counts for on a GPU whose use nothing tells."""

from collections.abc import Sequence
from dataclasses import replace

from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.estimator import Estimate
from swapper.memory.budget import capacity
from swapper.system.devices import HOST, Device, Memory, all_gpus_of


def assumed_use(model: Model, estimate: Estimate | None, devices: Sequence[Device]) -> Memory:
    """Its estimate, on such a card, or in RAM if it runs on such a GPU that shares the RAM.

    The buffers of the latter may lie outside the process, and would pass for another program's.
    """
    unmeasured = [gpu for gpu in all_gpus_of(devices) if not gpu.is_measured]
    if not (unmeasured and estimate):
        return {}
    memory = estimate.memory
    if memory.keys() == {HOST}:
        as_cards = [replace(gpu, is_unified=False, total=1) for gpu in unmeasured if gpu.is_unified]
        return memory if engine_for(model).gpu_shares(as_cards) else {}
    if model.vram is not None:
        return {}  # the owner's figure is better than an estimate
    cards = (gpu for gpu in unmeasured if gpu.name in memory)
    return {gpu.name: min(memory[gpu.name], capacity(gpu)) for gpu in cards}
