"""The kinds of server that a model can run on."""

from swapper.config.types import Model
from swapper.engines.base import Engine
from swapper.engines.llama.engine import LlamaEngine
from swapper.engines.llama.program import chat_page_command as chat_page_command

# The first of these that may run a command does. `LlamaEngine` takes all that are left, as a script
# or a container can hide a llama-server, and only asking the running server tells.
ENGINES: list[type[Engine]] = []
SLOT_FILE_STARTS = (b"qsgg",)  # swapper deletes a stray file only if it starts like one of these


def engine_for(model: Model) -> Engine:
    return next((engine for engine in ENGINES if engine.may_run(model)), LlamaEngine)(model)
