"""What an engine can tell of a model's memory before it has run."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from swapper.system.devices import Memory


@dataclass
class Breakdown:
    weights: int = 0
    cache: int = 0
    buffers: int = 0
    growth: int = 0  # the part of `buffers` that RAM shows only after a long prompt

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers


@dataclass
class Estimate:
    parts: defaultdict[str, Breakdown] = field(default_factory=lambda: defaultdict(Breakdown))

    @property
    def memory(self) -> dict[str, int]:
        return {device: parts.total for device, parts in self.parts.items()}

    @property
    def cache(self) -> int:
        return sum(parts.cache for parts in self.parts.values())


class Estimator(Protocol):
    context: int  # tokens for all slots together
    trained_context: int
    layers: int
    gpu_layers: int  # of those, as many as the command asks for

    @property
    def context_per_request(self) -> int: ...

    def estimate(self) -> Estimate: ...

    def precise_estimate(self) -> Estimate | None:
        """A better estimate, for which a program may be run."""

    def after_shrinking(self, memory: dict[str, int], budget: Memory) -> dict[str, int]:
        """The memory that is left to a server which shrinks itself to fit a GPU."""

    def largest_context(self, budget: Memory, most: int = 0, slots: int = 0) -> int:
        """The largest context that fits, for each slot if `slots` is given. 0 if none does."""

    def most_layers(self, budget: Memory) -> int | None:
        """The most layers that fit on the GPUs. None if it uses no GPU, or no number fits."""

    def advice(self, budget: Memory, names: tuple[str, str] | None = None) -> str:
        """How to make it fit, if it doesn't. `names` replace the flags for context and layers."""


def fits(memory: Memory, budget: Memory) -> bool:
    return all(size <= budget.get(device, size) for device, size in memory.items())
