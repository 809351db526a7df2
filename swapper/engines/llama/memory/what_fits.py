"""What would fit: the largest context, the most layers."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from swapper.config.units import GIB
from swapper.engines.base import Size
from swapper.engines.estimator import Estimate, fits
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import fit_params, offload
from swapper.engines.llama.memory.memory_use import Files, context_of, from_headers
from swapper.system.devices import Device, Memory, gpus_of

CONTEXT_STEP = 256
FIT_MARGIN = GIB  # what --fit leaves free
FIT_CONTEXT = 4096  # the least that --fit shrinks a context to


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
        self.layers = files.layers
        self.trained_context = files.model.number("context_length", 4096)
        asked = offload.gpu_layers(command)
        self.gpu_layers = self.layers if asked is None else min(asked, self.layers)

    @cached_property
    def context_per_request(self) -> int:
        """The context of one request, as the server will settle it."""
        command = self._command
        whole = _padded(self.context)
        if not command.number(flags.CONTEXT) and command.fits_itself:
            room = {gpu.name: gpu.total - FIT_MARGIN for gpu in gpus_of(self._devices)}
            whole = min(whole, max(self.largest_context(room), FIT_CONTEXT)) if room else whole
        limits = (
            whole if command.shares_pool else _padded(whole // command.slots),
            command.number(flags.CONTEXT_PER_SLOT) or 0,
            _longest_context(command, self.trained_context),
        )
        return min(limit for limit in limits if limit > 0)

    def estimate(self, size: Size | None = None) -> Estimate:
        words = (*self._command.words, *flags.size_words(size or Size()))
        return from_headers(self._files, replace(self._command, words=words), self._devices)

    def _fits(self, size: Size, budget: Memory) -> bool:
        return fits(self.estimate(size).memory, budget)

    def precise_estimate(self) -> Estimate | None:
        return fit_params.ask(self._files, self._command, self._devices)

    def after_shrinking(self, memory: dict[str, int], budget: Memory) -> dict[str, int]:
        """Left free to, llama-server shrinks itself to the GPU. It then takes all of it."""
        command = self._command
        is_free = offload.gpu_layers(command) is None or not command.number(flags.CONTEXT)
        if not (is_free and command.fits_itself):
            return memory
        free = {gpu.name: gpu.total - gpu.used for gpu in gpus_of(self._devices)}
        whole = {name for name in free if budget.get(name, 0) >= free[name] - 2 * GIB}
        return {d: min(size, budget[d]) if d in whole else size for d, size in memory.items()}

    def largest_context(self, budget: Memory, most: int = 0, slots: int = 0) -> int:
        def too_large(context: int) -> bool:
            return not self._fits(Size(slots or None, context * (slots or 1)), budget)

        contexts = range(CONTEXT_STEP, (most or self.context) + 1, CONTEXT_STEP)
        return bisect_left(contexts, True, key=too_large) * CONTEXT_STEP

    def most_layers(self, budget: Memory) -> int | None:
        uses_gpu = offload.shares(self._command, self._devices)
        counts = range(self.gpu_layers, -1, -1) if uses_gpu else ()
        return next((n for n in counts if self._fits(Size(gpu_layers=n), budget)), None)

    def advice(self, budget: Memory, names: tuple[str, str] | None = None) -> str:
        if fits(self.estimate().memory, budget):
            return ""
        options = []
        for_context, for_layers = names or ("-c", "-ngl")
        if context := self.largest_context(budget):
            options.append(f"a context of {context} ({for_context} {context})")
        if (n := self.most_layers(budget)) is not None:
            options.append(f"{n} of its {self.layers} layers on the GPU ({for_layers} {n})")
        if not options:
            return "No context size is small enough; it needs a smaller quantisation."
        return f"It would fit with {', or with '.join(options)}."
