"""How long a text may be for a model that embeds or ranks. Pure.

Most of them must have a whole text in one batch, so a longer context alone is of no use.
"""

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import Header

LAST_POOLING = 3
RANK_POOLING = 4
USUAL_BATCH = 2048  # llama-server's, for -b
USUAL_MICRO_BATCH = 512


def _splits_texts(command: Flags, model: Header) -> bool:
    """Whether only the last token counts, so that a text may span batches."""
    if model.get("attention.causal") is False or command.has(flags.RERANKING):
        return False
    if pooling := command.value(flags.POOLING):
        return pooling == "last"
    return model.number("pooling_type") == LAST_POOLING


def longest_text(command: Flags, model: Header) -> int | None:
    """The tokens that the batch has room for. None where it is no limit."""
    if command.generates or _splits_texts(command, model):
        return None
    batch = command.number(flags.BATCH) or USUAL_BATCH
    return min(batch, command.number(flags.MICRO_BATCH) or USUAL_MICRO_BATCH)


def batch_for(command: Flags, model: Header, context: int) -> int:
    """The batch with which a text may have all of that context."""
    return min(context, USUAL_BATCH) if _splits_texts(command, model) else context
