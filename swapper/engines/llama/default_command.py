"""The command for a model that was found as a file, and so has none of its own."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from swapper.config.macros import PORT
from swapper.config.sections import Discovered
from swapper.config.types import Model
from swapper.engines.base import Size
from swapper.engines.estimator import fits
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command.program import inspect, installed_server
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import GgufFile, header_if_readable
from swapper.engines.llama.memory import embedders, fitting, offload
from swapper.engines.llama.memory.memory_use import Files
from swapper.engines.llama.memory.what_fits import LlamaEstimator
from swapper.system.devices import HOST, Device, Memory

LONGEST_CONTEXT = 32768  # enough for agents, and short enough to leave room for other models
SHORTEST_CONTEXT = 512
FALLBACK_CONTEXT = 4096  # when no more fits, even with part of the model in RAM
LONGEST_EMBEDDING = 2048  # unless it is set, as the buffers grow with its square
_ADDS_UP = re.compile(r"-ot|--(lora|override|control-vector|logit-bias|dry-sequence)")


def command_for(
    model: GgufFile,
    projector: GgufFile | None,
    settings: tuple[Discovered, Discovered, Discovered],
    devices: Sequence[Device],
    capacity: Memory,
) -> tuple[tuple[str, ...], str]:
    """A found model's command, and a remark on its kind and its size.

    `settings` are those of its store, those of all found models, and its own.
    """
    cmd = [*installed_server(), "--port", PORT, "-m", str(model.path)]
    cmd += ["--mmproj", str(projector.path)] if projector else []
    header = model.header
    files = Files(header, projector=projector.header if projector else None)
    pooling = header.number("pooling_type")
    trained = header.number("context_length", FALLBACK_CONTEXT)
    remarks = [f"{header.architecture}, trained on a context of {trained}"]
    if pooling == embedders.RANK_POOLING or "cls.output.weight" in header.tensors:
        remarks.append("a reranker")
        cmd = _for_texts([*cmd, "--reranking"], files, settings, trained)
    elif pooling or header.get("attention.causal") is False:
        remarks.append("an embedding model")
        cmd = _for_texts([*cmd, "--embeddings"], files, settings, trained)
    else:
        remarks += ["with vision"] if projector else []
        layers = [words for one in settings for words in (_with_context(one.context), one.args)]
        cmd += _merged(layers)
    if draft := _flags_of(cmd).value(flags.DRAFT_MODEL):
        files = replace(files, draft=header_if_readable(Path(draft)))
    if not _has_any(cmd, flags.CONTEXT, flags.CONTEXT_PER_SLOT):
        estimator = LlamaEstimator(files, _flags_of(cmd), devices)
        cmd += _with_context(_context(estimator, capacity, trained))
    cmd += _within_budget(files, _flags_of(cmd), devices, capacity)
    fit = LlamaEstimator(files, _flags_of(cmd), devices).own_fit({})
    if fit and fit.spill:
        remarks.append(fit.describe_spill())
    return tuple(cmd), "; ".join(remarks)


def _flags_of(cmd: Sequence[str]) -> Flags:
    return Flags.of(Model(cmd=tuple(cmd)))


def _has_any(cmd: Sequence[str], *wanted: flags.Flag) -> bool:
    words = set(map(flags.normalized, cmd))
    return any(name in words for flag in wanted for name in flag.names)


def _for_texts(
    cmd: list[str], files: Files, settings: tuple[Discovered, Discovered, Discovered], trained: int
) -> list[str]:
    """The whole command of a model that embeds or ranks.

    Sizes that are meant for all found models are left out, as they would take gigabytes here.
    """
    stored, shared, own = settings
    context = min(trained, stored.context or LONGEST_EMBEDDING)
    sizes = flags.CONTEXT, flags.BATCH, flags.MICRO_BATCH
    groups = (group for group in flags.groups(shared.args) if not _has_any(group, *sizes))
    general = [word for group in groups for word in group]
    layers = [_with_context(context), stored.args, general, _with_context(own.context), own.args]
    cmd = [*cmd, *_merged(layers)]
    batch = LlamaEstimator(files, _flags_of(cmd), ()).batch_for_texts()
    for flag in (flags.BATCH, flags.MICRO_BATCH):
        if not _has_any(cmd, flag):
            cmd += [flag.names[0], str(batch)]
    return cmd


def _within_budget(
    files: Files, command: Flags, devices: Sequence[Device], capacity: Memory
) -> list[str]:
    """Flags for a model that is too large for the GPUs' budget. One that fits never gets any."""
    estimator = LlamaEstimator(files, command, devices)
    on_gpus = {device: size for device, size in capacity.items() if device != HOST}
    if fits(estimator.estimate().memory, on_gpus) or estimator.own_fit({}) is None:
        return []
    return fitting.words_for_budget(command, offload.chosen_gpus(command, devices), capacity)


def _with_context(tokens: int | None) -> list[str]:
    return flags.size_words(Size(context=tokens))


def _merged(layers: Sequence[Sequence[str]]) -> list[str]:
    """The layers' flags as one list. A later one replaces an earlier, as repeats are frowned on."""
    merged: list[tuple[str, ...]] = []
    for layer in layers:
        groups = list(flags.groups(layer))
        names = {group[0] for group in groups if not _ADDS_UP.match(group[0])}
        merged = [group for group in merged if group[0] not in names] + groups
    return [word for group in merged for word in group]


def own_flags_in(args: Sequence[str]) -> list[str]:
    """The flags among `args` that only swapper may give a found model."""
    return [word for word in args if word in (*flags.MODEL.names, *flags.PORT.names)]


def saves_with_projector() -> bool:
    """Whether the installed server gives a vision model snapshots. With none, a new one will."""
    return not old_builds.is_old(inspect(Model(cmd=installed_server())))


def _context(estimator: LlamaEstimator, capacity: Memory, trained: int) -> int:
    longest = min(trained, LONGEST_CONTEXT)
    context = estimator.largest_context(capacity, longest)
    if context < min(SHORTEST_CONTEXT, longest // 2):
        return _context_with_spill(estimator, capacity, longest)
    # A power of two, which also leaves a margin for the estimate's error.
    return longest if context > longest - 256 else 1 << context.bit_length() - 1


def _context_with_spill(estimator: LlamaEstimator, capacity: Memory, longest: int) -> int:
    """The context of a model whose weights overflow the GPUs.

    Nothing but the context is set, which leaves the rest to the server's --fit. That knows the
    exact sizes and what is free at each start, so the command and its snapshots can stay the same.
    """
    shortest = min(longest, FALLBACK_CONTEXT)
    least = estimator.ram_after_spilling(capacity, shortest)
    if least is None:
        return shortest
    # The context may take half of the RAM that the weights leave. The rest is for other programs.
    most = (least + capacity.get(HOST, math.inf)) / 2
    context = longest
    while context > shortest and (estimator.ram_after_spilling(capacity, context) or 0) > most:
        context = 1 << (context - 1).bit_length() - 1
    return context
