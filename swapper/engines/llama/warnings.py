"""What will go wrong when a model is started, as far as its command shows."""

import importlib.util
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from swapper.config.problems import Report
from swapper.config.types import Config, Model
from swapper.engines.failures import missing_program
from swapper.engines.launch import uses_slot_dir
from swapper.engines.llama import flags, program
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.gguf import shards
from swapper.engines.llama.refused_flags import refusals


def diagnose(config: Config, report: Report) -> None:
    if config.cluster and not importlib.util.find_spec("nats"):
        report.warn(
            "cluster", 'this needs an extra. In swapper\'s checkout: pip install ".[cluster]"'
        )
    if config.cluster and len(config.cluster.secret) < 16:
        report.warn("cluster.secret", "this is short enough to guess. Use `openssl rand -hex 32`")
    for model in config.models.values():
        for problem in _problems(model, bool(config.snapshots)) if model.cmd else ():
            report.warn(f"models.{model.id}.cmd", problem)


def _problems(model: Model, snapshots: bool) -> Iterator[str]:
    command = program.inspect(model)
    if not shutil.which(model.cmd[0], path=command.env.get("PATH")):
        yield missing_program(model.cmd[0])
    if flags.mentions_llama(model):
        yield from refusals(command)
    yield from _other_port(model, command)
    if command.program:
        for flag in (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR):
            named = command.value(flag)
            for path in shards(Path(named)) if named and not command.value(flags.HUB_REPO) else ():
                if not _exists(path):
                    hint = "; no shell expands ~ or $" if str(path)[0] in "~$" else ""
                    yield f'the file "{path}" does not exist{hint}. Check the path'
        if snapshots and command.value(flags.SLOT_SAVE_PATH) and not uses_slot_dir(model):
            yield "swapper overrides --slot-save-path. Remove it, or set `snapshots: false`"
    if command.has(flags.FLASH_ATTENTION) and flags.mentions_llama(model):
        value = command.value(flags.FLASH_ATTENTION)
        if value is None or (value.startswith("-") and value != "-1"):
            yield "newer builds of llama-server refuse -fa without a value. Write `-fa on`"
    if "#" in model.cmd or any(word.startswith(" -") for word in model.cmd):
        yield (
            "a comment or a final \\ has become an argument. "
            "Write `cmd: |`, with comments on lines of their own"
        )


def _other_port(model: Model, command: Flags) -> Iterator[str]:
    option = (command.options or {}).get(flags.PORT.names[0])
    default = re.search(r"default: (\d+)", option.description) if option else None
    if default and command.program and model.fixed_address and not command.value(flags.PORT):
        port = urlsplit(model.proxy).port
        if port != int(default[1]):
            yield f"this llama-server listens on {default[1]}, unlike `proxy`. Add `--port {port}`"


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
