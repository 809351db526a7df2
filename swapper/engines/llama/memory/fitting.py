"""What llama-server's --fit may do with a command, after llama.cpp's common/fit.cpp. Pure.

It first shortens the context, then moves experts to RAM, and only then whole layers. It changes
nothing that the command has set.
"""

import re
from collections.abc import Sequence

from swapper.config.units import GIB, MIB
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system.devices import Device, Memory

MARGIN = GIB  # that it leaves free on each GPU
SHORTEST_CONTEXT = 4096
_PLACING_TENSORS = (flags.OVERRIDE_TENSOR, flags.CPU_MOE_LAYERS, flags.CPU_FEED_FORWARD_LAYERS)


def is_on(command: Flags) -> bool:
    return command.fits_itself and command.value(flags.SPLIT_MODE) != "tensor"


def shortest_context(command: Flags) -> int | None:
    """The least that it cuts the context to. None if the command has set that."""
    if command.value(flags.CONTEXT) or command.number(flags.CONTEXT_PER_SLOT):
        return None
    each = command.number(flags.FIT_CONTEXT) or SHORTEST_CONTEXT
    return each if command.shares_pool else each * command.slots


def may_move_weights(command: Flags, gpus: Sequence[Device]) -> bool:
    if command.value(flags.GPU_LAYERS) not in (None, "auto", "-1"):
        return False
    if command.has(flags.CPU_MOE):
        return False
    if any(command.value(flag) not in (None, "0") for flag in _PLACING_TENSORS):
        return False
    has_split = command.value(flags.TENSOR_SPLIT) or command.value(flags.SPLIT_MODE) == "row"
    return len(gpus) == 1 or not has_split


def room(command: Flags, gpus: Sequence[Device], free: Memory) -> dict[str, int]:
    """The most that it takes of each GPU."""
    given = re.findall(r"\d{1,12}", command.value(flags.FIT_MARGINS) or "")
    margins = [int(mebibytes) * MIB for mebibytes in given]
    if len(margins) == 1:
        margins *= len(gpus)
    margins += [MARGIN] * len(gpus)
    pairs = zip(gpus, margins, strict=False)
    return {gpu.name: max(0, free.get(gpu.name, gpu.total) - margin) for gpu, margin in pairs}


def words_for_budget(command: Flags, gpus: Sequence[Device], budget: Memory) -> list[str]:
    """The flag that keeps it within a budget that is less than it would take by itself."""
    margins = [max(MARGIN, gpu.total - budget.get(gpu.name, gpu.total)) for gpu in gpus]
    if command.value(flags.FIT_MARGINS) or set(margins) <= {MARGIN}:
        return []
    return ["--fit-target", ",".join(str(-(-margin // MIB)) for margin in margins)]
