"""What will go wrong when a model is started, as far as its command shows."""

import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path

from swapper.backends import flags
from swapper.backends.failures import INSTALL_HINT
from swapper.backends.flags import Flags
from swapper.backends.gguf import shards
from swapper.backends.launch import uses_slot_dir
from swapper.config.problems import Report
from swapper.config.types import Config, Model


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
    command, program = Flags.of(model), model.cmd[0]
    if not shutil.which(program, path=command.env.get("PATH")):
        fix = INSTALL_HINT if program == "llama-server" else "Install it, or give its full path"
        yield f'the program "{program}" was not found. {fix}'
    if command.program:
        for flag in (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR):
            named = command.value(flag)
            for path in shards(Path(named)) if named and not command.value(flags.HUB_REPO) else ():
                if not _exists(path):
                    hint = "; no shell expands ~ or $" if str(path)[0] in "~$" else ""
                    yield f'the file "{path}" does not exist{hint}. Check the path'
        if snapshots and command.value(flags.SLOT_SAVE_PATH) and not uses_slot_dir(model):
            yield "swapper overrides --slot-save-path. Remove it, or set `snapshots: false`"
    if command.has(flags.FLASH_ATTENTION) and any("llama-server" in word for word in model.cmd):
        value = command.value(flags.FLASH_ATTENTION)
        if value is None or (value.startswith("-") and value != "-1"):
            yield "newer builds of llama-server refuse -fa without a value. Write `-fa on`"
    if "#" in model.cmd or any(word.startswith(" -") for word in model.cmd):
        yield (
            "a comment or a final \\ has become an argument. "
            "Write `cmd: |`, with comments on lines of their own"
        )


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
