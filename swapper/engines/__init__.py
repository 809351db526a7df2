"""The kinds of server that a model can run on."""

from swapper.config.types import Model
from swapper.engines.base import Engine
from swapper.engines.llama.command.program import chat_page_command as chat_page_command
from swapper.engines.llama.engine import LlamaEngine
from swapper.engines.llama.install.idle_gpu import why_gpu_is_idle as why_gpu_is_idle
from swapper.engines.llama.install.unmeasured import find_unmeasured as find_unmeasured
from swapper.engines.plain import PlainEngine

# The first of these that may run a command does. `LlamaEngine` comes last, as it also claims every
# script and container that may hide a llama-server: only asking the running server tells.
ENGINES: list[type[Engine]] = [LlamaEngine]
SLOT_FILE_STARTS = (b"qsgg",)  # swapper deletes a stray file only if it starts like one of these


def engine_for(model: Model) -> Engine:
    return next((engine for engine in ENGINES if engine.may_run(model)), PlainEngine)(model)
