"""The ways to keep part of a model in RAM, from the fastest to the slowest. Pure.

Experts go before layers, as a token uses few of them, and attention and the KV cache then stay on
the GPU.
"""

from swapper.engines.estimator import Spill
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import offload
from swapper.engines.llama.memory.memory_use import Files


def in_order(files: Files, command: Flags) -> list[Spill]:
    """The first has the layers that the command asks for, and each later one less on the GPU."""
    asked = offload.gpu_layers(command)
    on_gpu = files.layers if asked is None else min(asked, files.layers)
    experts = files.expert_layers
    in_ram = max(0, command.number(flags.CPU_MOE_LAYERS) or 0)
    if command.has(flags.CPU_MOE):
        in_ram = experts
    all_experts = experts if in_ram < experts else None
    return [
        _with_layers(files, on_gpu, None),
        *(_with_experts(experts, count) for count in range(in_ram + 1, experts + 1)),
        *(_with_layers(files, count, all_experts) for count in reversed(range(on_gpu))),
    ]


def _with_experts(layers: int, in_ram: int) -> Spill:
    return Spill(None, in_ram, f"the experts of {in_ram} of its {layers} layers in RAM")


def _with_layers(files: Files, on_gpu: int, experts_in_ram: int | None) -> Spill:
    description = f"only {on_gpu} of its {files.layers} layers on the GPU"
    if experts_in_ram:
        description = f"all its experts in RAM and {description}"
    return Spill(on_gpu, experts_in_ram, description)


def after(spills: list[Spill], failed: Spill) -> Spill | None:
    """One that takes about a quarter of the way further: of all experts, or of the layers left."""
    later = spills[spills.index(failed) + 1 :]
    of_experts = [spill for spill in later if spill.gpu_layers is None]
    if of_experts:
        step = -(-(of_experts[-1].experts_in_ram or 0) // 4)
        return of_experts[:step][-1]
    if not later:
        return None
    return later[-1 - len(later) * 3 // 4]
