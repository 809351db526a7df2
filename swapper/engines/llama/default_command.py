"""The command for a model that was found as a file, and so has none of its own."""

import re
from collections.abc import Sequence

from swapper.config.macros import PORT
from swapper.config.sections import Discovered
from swapper.config.types import Model
from swapper.engines.base import Size
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command.program import inspect, installed_server
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import GgufFile
from swapper.engines.llama.memory.memory_use import Files
from swapper.engines.llama.memory.what_fits import LlamaEstimator
from swapper.system.devices import Device, Memory

LONGEST_CONTEXT = 32768  # enough for agents, and short enough to leave room for other models
SHORTEST_CONTEXT = 512
FALLBACK_CONTEXT = 4096  # when the weights alone overflow the GPU, and --fit will spill some
LONGEST_EMBEDDING = 2048  # an input must fit one batch, whose buffers grow with its square
RANK_POOLING = 4
_ADDS_UP = re.compile(r"-ot|--(lora|override|control-vector|logit-bias|dry-sequence)")


def command_for(
    model: GgufFile,
    projector: GgufFile | None,
    settings: tuple[Discovered, Discovered, Discovered],
    devices: Sequence[Device],
    capacity: Memory,
) -> tuple[tuple[str, ...], str]:
    """A found model's command, and a remark on its kind.

    `settings` are those of its store, those of all found models, and its own.
    """
    cmd = [*installed_server(), "--port", PORT, "-m", str(model.path)]
    cmd += ["--mmproj", str(projector.path)] if projector else []
    header = model.header
    pooling = model.header.number("pooling_type")
    trained = header.number("context_length", FALLBACK_CONTEXT)
    if pooling == RANK_POOLING or "cls.output.weight" in header.tensors:
        kind = "; a reranker"
        role = ["--reranking"]
    elif pooling or header.get("attention.causal") is False:
        kind = "; an embedding model"
        role = ["--embeddings"]
    else:
        kind = "; with vision" if projector else ""
        role = []
    _, shared, own = settings
    if role:  # a context that is meant for the chat models would take gigabytes of buffers
        context = str(own.context or min(trained, LONGEST_EMBEDDING))
        chosen = ["-c", context, "-b", context, "-ub", context]
        layers = [
            role,
            *([shared.args, chosen] if own.context else [chosen, shared.args]),
            own.args,
        ]
    else:
        layers = [words for one in settings for words in (_with_context(one.context), one.args)]
    cmd += _merged(layers)
    if {*flags.CONTEXT.names, *flags.CONTEXT_PER_SLOT.names}.isdisjoint(map(flags.normalized, cmd)):
        command = Flags.of(Model(cmd=tuple(cmd)))
        files = Files(header, projector=projector.header if projector else None)
        cmd += _with_context(_context(LlamaEstimator(files, command, devices), capacity, trained))
    return tuple(cmd), f"{header.architecture}, trained on a context of {trained}{kind}"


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
        return min(trained, FALLBACK_CONTEXT)
    # A power of two, which also leaves a margin for the estimate's error.
    return longest if context > longest - 256 else 1 << context.bit_length() - 1
