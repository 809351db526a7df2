"""The command for a model that was found as a file, and so has none of its own."""

from collections.abc import Sequence

from swapper.config.macros import PORT
from swapper.config.types import Model
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import GgufFile
from swapper.engines.llama.memory_use import Files
from swapper.engines.llama.program import inspect, installed_server
from swapper.engines.llama.what_fits import LlamaEstimator
from swapper.system.devices import Device, Memory

LONGEST_CONTEXT = 32768  # enough for agents, and short enough to leave room for other models
SHORTEST_CONTEXT = 512
FALLBACK_CONTEXT = 4096  # when the weights alone overflow the GPU, and --fit will spill some
LONGEST_EMBEDDING = 2048  # an input must fit one batch, whose buffers grow with its square
RANK_POOLING = 4


def command_for(
    model: GgufFile, projector: GgufFile | None, devices: Sequence[Device], capacity: Memory
) -> tuple[tuple[str, ...], str]:
    """With a remark on what kind of model it is."""
    cmd = [*installed_server(), "--port", PORT, "-m", str(model.path)]
    cmd += ["--mmproj", str(projector.path)] if projector else []
    header, pooling = model.header, model.header.number("pooling_type")
    trained = header.number("context_length", FALLBACK_CONTEXT)
    if pooling == RANK_POOLING or "cls.output.weight" in header.tensors:
        kind, role = "; a reranker", ["--reranking"]
    elif pooling or header.get("attention.causal") is False:
        kind, role = "; an embedding model", ["--embeddings"]
    else:
        kind, role = "; with vision" if projector else "", []
    if role:
        context = str(min(trained, LONGEST_EMBEDDING))
        cmd += [*role, "-c", context, "-b", context, "-ub", context]
    else:
        files = Files(header, projector=projector.header if projector else None)
        estimator = LlamaEstimator(files, Flags.of(Model(cmd=tuple(cmd))), devices)
        cmd += ["-c", str(_context(estimator, capacity, trained))]
    return tuple(cmd), f"{header.architecture}, trained on a context of {trained}{kind}"


def saves_with_projector() -> bool:
    """Whether the installed server gives a vision model snapshots. With none, a new one will."""
    return inspect(Model(cmd=installed_server())).is_recent_build is not False


def _context(estimator: LlamaEstimator, capacity: Memory, trained: int) -> int:
    longest = min(trained, LONGEST_CONTEXT)
    context = estimator.largest_context(capacity, longest)
    if context < min(SHORTEST_CONTEXT, longest // 2):
        return min(trained, FALLBACK_CONTEXT)
    # A power of two, which also leaves a margin for the estimate's error.
    return longest if context > longest - 256 else 1 << context.bit_length() - 1
