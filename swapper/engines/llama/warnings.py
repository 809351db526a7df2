"""What will go wrong when a model is started, as far as its command shows."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from swapper.config.types import Model
from swapper.engines.launch import uses_slot_dir
from swapper.engines.llama import flags, program
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import shards
from swapper.engines.llama.refused_flags import refusals
from swapper.system.storage import stamps


def command_warnings(model: Model, snapshots: bool) -> Iterator[str]:
    command = program.inspect(model)
    if flags.mentions_llama(model):
        yield from refusals(command)
    yield from _other_port(model, command)
    if command.program:
        for flag in (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR):
            named = command.value(flag)
            for path in shards(Path(named)) if named and not command.value(flags.HUB_REPO) else ():
                if not stamps([path])[0]:
                    hint = "; no shell expands ~ or $" if str(path)[0] in "~$" else ""
                    yield f'the file "{path}" does not exist{hint}. Check the path'
        if snapshots and command.value(flags.SLOT_SAVE_PATH) and not uses_slot_dir(model):
            yield "swapper overrides --slot-save-path. Remove it, or set `snapshots: false`"
    if command.has(flags.FLASH_ATTENTION) and flags.mentions_llama(model):
        value = command.value(flags.FLASH_ATTENTION)
        if value is None or (value.startswith("-") and value != "-1"):
            yield "newer builds of llama-server refuse -fa without a value. Write `-fa on`"


def _other_port(model: Model, command: Flags) -> Iterator[str]:
    option = (command.options or {}).get(flags.PORT.names[0])
    default = re.search(r"default: (\d+)", option.description) if option else None
    if default and command.program and model.fixed_address and not command.value(flags.PORT):
        port = urlsplit(model.proxy).port
        if port != int(default[1]):
            yield f"this llama-server listens on {default[1]}, unlike `proxy`. Add `--port {port}`"
