"""What would fit: the largest context, and the least of the model in RAM."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from swapper.engines.base import Size
from swapper.engines.estimator import Breakdown, Estimate, OwnFit, Spill, fits
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import embedders, fit_params, fitting, offload, spills
from swapper.engines.llama.memory.memory_use import Files, context_of, from_headers
from swapper.system.devices import HOST, Device, Memory, gpus_of

CONTEXT_STEP = 256


def _padded(context: int) -> int:
    return context + -context % CONTEXT_STEP


def _longest_context(command: Flags, trained: int) -> int:
    """The most that the server gives a slot: the trained context, unless it is told otherwise."""
    overridden = re.findall(r"\.context_length=int:(\d+)", " ".join(command.words))
    trained = int(overridden[-1]) if overridden else trained
    scale = command.value(flags.ROPE_SCALE)
    asks_for_yarn = command.value(flags.ROPE_SCALING) == "yarn"
    is_stretched = asks_for_yarn and not old_builds.caps_stretched_context(command)
    if is_stretched and re.fullmatch(r"\d+(\.\d+)?", scale or ""):
        return int((command.number(flags.YARN_CONTEXT) or trained) * float(scale or 1))
    return trained


class LlamaEstimator:
    def __init__(self, files: Files, command: Flags, devices: Sequence[Device]) -> None:
        self._files = files
        self._command = command
        self._devices = devices
        self.context = context_of(command, files.model)
        self.trained_context = files.model.number("context_length", 4096)
        self.longest_text = embedders.longest_text(command, files.model)
        self._uses_gpu = bool(offload.shares(command, devices))
        self._memories: dict[Size, Memory] = {}

    @cached_property
    def _spills(self) -> list[Spill]:
        return spills.in_order(self._files, self._command)

    @property
    def context_per_request(self) -> int:
        return min(self.context_per_slot, self.longest_text or self.context_per_slot)

    @cached_property
    def context_per_slot(self) -> int:
        """As the server will settle it."""
        command = self._command
        whole = _padded(self.context)
        if self._uses_gpu and command.fits_itself and not command.number(flags.CONTEXT):
            room = fitting.room(command, gpus_of(self._devices), {})
            whole = min(whole, max(self.largest_context(room), fitting.SHORTEST_CONTEXT))
        limits = (
            whole if command.shares_pool else _padded(whole // command.slots),
            command.number(flags.CONTEXT_PER_SLOT) or 0,
            _longest_context(command, self.trained_context),
        )
        return min(limit for limit in limits if limit > 0)

    def batch_for_texts(self) -> int:
        """The batch with which a text to embed or rank may have all of a slot's context."""
        return embedders.batch_for(self._command, self._files.model, self.context_per_slot)

    def estimate(self, size: Size | None = None) -> Estimate:
        words = (*self._command.words, *flags.size_words(size or Size()))
        return from_headers(self._files, replace(self._command, words=words), self._devices)

    def _memory(self, size: Size) -> Memory:
        """It is remembered, as each look at the budget searches the same sizes again."""
        if size not in self._memories:
            self._memories[size] = self.estimate(size).memory
        return self._memories[size]

    def precise_estimate(self) -> Estimate | None:
        return fit_params.ask(self._files, self._command, self._devices)

    def own_fit(self, free: Memory) -> OwnFit | None:
        command = self._command
        gpus = offload.chosen_gpus(command, self._devices)
        if not (self._uses_gpu and fitting.is_on(command)):
            return None
        shortest = fitting.shortest_context(command)
        may_move_weights = fitting.may_move_weights(command, gpus)
        if shortest is None and not may_move_weights:
            return None
        room = fitting.room(command, gpus, free)

        def has_room(size: Size) -> bool:
            if may_move_weights:
                return self._fits_together(size, room)
            return fits(self._memory(size), room)

        if has_room(Size()):
            return OwnFit(room, self.context)
        least = min(shortest or self.context, self.context)
        longer = range(least, self.context, CONTEXT_STEP)
        count = bisect_left(longer, True, key=lambda n: not has_room(Size(context=n)))
        if count:
            context = longer[count - 1]
            return OwnFit(room, context, _spread(self.estimate(Size(context=context)), room))
        if not may_move_weights:
            return None
        spill = self._own_spill(room, least)
        return OwnFit(room, least, _spread(self.estimate(_size(spill, least)), room), spill)

    def _fits_together(self, size: Size, room: Memory) -> bool:
        """Whether the GPUs hold it between them, as --fit moves layers from one to another."""
        memory = self._memory(size)
        return sum(memory.get(gpu, 0) for gpu in room) <= sum(room.values())

    def _own_spill(self, room: Memory, context: int) -> Spill:
        def is_enough(spill: Spill) -> bool:
            return self._fits_together(_size(spill, context), room)

        return self._spills[bisect_left(self._spills, True, key=is_enough)]

    def ram_after_spilling(self, budget: Memory, context: int) -> int | None:
        """Its RAM, once --fit has filled the GPUs up to the budget. None if that may not."""
        command = self._command
        gpus = offload.chosen_gpus(command, self._devices)
        if not (self._uses_gpu and fitting.is_on(command)):
            return None
        if not fitting.may_move_weights(command, gpus):
            return None
        own = fitting.room(command, gpus, {})
        room = {gpu: min(size, budget.get(gpu, size)) for gpu, size in own.items()}
        return self._memory(_size(self._own_spill(room, context), context))[HOST]

    def _longest_with_spill(self, budget: Memory) -> int:
        """For a model that --fit may spill, and whose part in RAM is too large. Otherwise 0."""

        def too_large(context: int) -> bool:
            ram = self.ram_after_spilling(budget, context)
            return ram is None or ram > budget.get(HOST, ram)

        contexts = range(CONTEXT_STEP, self.context + 1, CONTEXT_STEP)
        count = bisect_left(contexts, True, key=too_large)
        return 0 if count == len(contexts) else count * CONTEXT_STEP

    def largest_context(self, budget: Memory, most: int = 0, slots: int = 0) -> int:
        def too_large(context: int) -> bool:
            return not fits(self._memory(Size(slots or None, context * (slots or 1))), budget)

        contexts = range(CONTEXT_STEP, (most or self.context) + 1, CONTEXT_STEP)
        return bisect_left(contexts, True, key=too_large) * CONTEXT_STEP

    def least_spill(self, budget: Memory) -> Spill | None:
        ways = self._spills if self._uses_gpu else ()
        return next((spill for spill in ways if fits(self._memory(_size(spill)), budget)), None)

    def larger_spill(self, budget: Memory) -> Spill | None:
        return spills.after(self._spills, self.least_spill(budget) or self._spills[0])

    def advice(self, budget: Memory, names: tuple[str, str] | None = None) -> str:
        if fits(self._memory(Size()), budget):
            return ""
        options = []
        for_context, for_layers = names or ("-c", "-ngl")
        if context := self.largest_context(budget) or self._longest_with_spill(budget):
            options.append(f"a context of {context} ({for_context} {context})")
        if spill := self.least_spill(budget):
            given = {"--n-cpu-moe": spill.experts_in_ram, for_layers: spill.gpu_layers}
            words = " ".join(f"{flag} {n}" for flag, n in given.items() if n is not None)
            options.append(f"{spill.description} ({words})")
        if not options:
            return "No context size is small enough; it needs a smaller quantisation."
        return f"It would fit with {', or with '.join(options)}."


def _size(spill: Spill, context: int | None = None) -> Size:
    return Size(context=context, gpu_layers=spill.gpu_layers, experts_in_ram=spill.experts_in_ram)


def _spread(estimate: Estimate, room: Memory) -> Estimate:
    """The estimate with what is on the GPUs shared out by their room, as --fit fills each."""
    on_gpus = [estimate.parts.pop(gpu) for gpu in room if gpu in estimate.parts]
    all_room = sum(room.values())
    for gpu in room if on_gpus else ():
        estimate.parts[gpu] = Breakdown(
            weights=sum(part.weights for part in on_gpus) * room[gpu] // all_room,
            cache=sum(part.cache for part in on_gpus) * room[gpu] // all_room,
            buffers=sum(part.buffers for part in on_gpus) * room[gpu] // all_room,
        )
    return estimate
