"""What would fit: the largest context, the most layers. Pure."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from swapper.engines.llama import flags, offload
from swapper.engines.llama.estimate import Estimate, Files, context_of, from_headers
from swapper.engines.llama.flags import Flags
from swapper.system.devices import Device

CONTEXT_STEP = 256


def fits(memory: Mapping[str, int], budget: Mapping[str, int]) -> bool:
    return all(size <= budget.get(device, size) for device, size in memory.items())


@dataclass(frozen=True)
class Fitting:
    files: Files
    command: Flags
    devices: Sequence[Device]

    def estimate(self, changes: Mapping[flags.Flag, int]) -> Estimate:
        words = [word for flag, value in changes.items() for word in (flag.names[0], str(value))]
        command = replace(self.command, words=(*self.command.words, *words))
        return from_headers(self.files, command, self.devices)

    def largest_context(self, budget: Mapping[str, int], most: int = 0, slots: int = 0) -> int:
        """Per slot, if `slots` is given. 0 if none fits."""
        most = most or context_of(self.command, self.files.model)
        contexts = range(CONTEXT_STEP, most + 1, CONTEXT_STEP)

        def too_large(context: int) -> bool:
            changes = {flags.CONTEXT: context * (slots or 1)} | (
                {flags.PARALLEL: slots} if slots else {}
            )
            return not fits(self.estimate(changes).memory, budget)

        return bisect_left(contexts, True, key=too_large) * CONTEXT_STEP

    def most_layers(self, budget: Mapping[str, int]) -> int | None:
        """None if it uses no GPU, or doesn't fit with any number."""
        if not offload.shares(self.command, self.devices):
            return None
        most = min(offload.gpu_layers(self.command) or self.files.layers, self.files.layers)
        counts = range(most, -1, -1)
        return next(
            (n for n in counts if fits(self.estimate({flags.GPU_LAYERS: n}).memory, budget)), None
        )

    def advice(self, budget: Mapping[str, int]) -> str:
        """A sentence on how to make it smaller, or nothing if by this estimate it fits."""
        if fits(self.estimate({}).memory, budget):
            return ""
        options = []
        if context := self.largest_context(budget):
            options.append(f"a context of {context} (-c {context})")
        if (layers := self.most_layers(budget)) is not None:
            options.append(f"{layers} of its {self.files.layers} layers on the GPU (-ngl {layers})")
        if not options:
            return "No context size is small enough; it needs a smaller quantisation."
        return f"It would fit with {', or with '.join(options)}."
