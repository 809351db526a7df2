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


@dataclass(frozen=True)
class Spill:
    """The part of a model that is kept in RAM, for want of room on the GPUs."""

    gpu_layers: int | None  # None: as many as its command asks for
    experts_in_ram: int | None  # the number of layers whose experts are there
    description: str  # as in "12 of its 17 layers on the GPU"


@dataclass(frozen=True)
class OwnFit:
    """How a server will size itself to the GPU memory that it finds free."""

    room: Memory  # the most that it will take of each GPU
    context: int
    estimate: Estimate | None = None  # None if it need not shrink
    spill: Spill | None = None

    def describe_spill(self) -> str:
        """Empty if all of the model is on the GPUs."""
        if self.spill is None:
            return ""
        return (
            f"it is too large for the GPU, so with a context of {self.context} "
            f"it will have {self.spill.description}, by estimate"
        )


class Estimator(Protocol):
    context: int  # tokens for all slots together
    trained_context: int
    longest_text: int | None  # to embed or rank, where something else than the context limits it

    @property
    def context_per_request(self) -> int: ...

    def estimate(self) -> Estimate: ...

    def precise_estimate(self) -> Estimate | None:
        """A better estimate, for which a program may be run."""

    def own_fit(self, free: Memory) -> OwnFit | None:
        """None if its command doesn't let the server fit itself into what is free on the GPUs."""

    def largest_context(self, budget: Memory, most: int = 0, slots: int = 0) -> int:
        """The largest context that fits, for each slot if `slots` is given. 0 if none does."""

    def least_spill(self, budget: Memory) -> Spill | None:
        """The least that must be in RAM. None if it uses no GPU, or if it can't fit."""

    def larger_spill(self, budget: Memory) -> Spill | None:
        """What to try when a GPU has run out of memory. None if nothing is on one."""

    def advice(self, budget: Memory, names: tuple[str, str] | None = None) -> str:
        """How to make it fit, if it doesn't. `names` replace the flags for context and layers."""


def fits(memory: Memory, budget: Memory) -> bool:
    return all(size <= budget.get(device, size) for device, size in memory.items())
