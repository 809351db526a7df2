"""What will go wrong at a llama-server's start, as far as its command shows. It blocks."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from swapper.config.macros import PORT
from swapper.config.types import Model
from swapper.engines import failures
from swapper.engines.launch import uses_slot_dir
from swapper.engines.llama import flags, gguf
from swapper.engines.llama.command import in_container, output, program
from swapper.engines.llama.command.refused_flags import refusals
from swapper.engines.llama.flags import Flags
from swapper.system import presence, programs
from swapper.system.shell import EXPANDED
from swapper.system.storage import stamps

_DOWNLOAD = re.compile(r"-(hf\w*|m?mu|dr)|--.*(hf|url|docker).*|LLAMA_ARG_.*(HF|URL|DOCKER).*")


def obstacle(model: Model) -> str | None:
    """What is sure to stop the server from loading or from serving. In doubt there is nothing."""
    command = program.inspect(model)
    if command.shows_everything and command.program == model.cmd[0]:
        return _refused_flag(model, command) or _bad_file(command) or bad_key_file(command)
    if (run := in_container.run_of(model)) and in_container.runs_server_itself(run, command.env):
        return _bad_file(in_container.flags_of(model, run), is_mounted=True)
    return None


def _bad_file(command: Flags, *, is_mounted: bool = False) -> str | None:
    settings = (*command.words, *command.env, *(f"--{name}" for name in command.configured))
    if any(map(_DOWNLOAD.fullmatch, settings)):
        return None
    for name in filter(None, map(command.value, (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR))):
        try:
            if not gguf.read_model(Path(name)).complete:
                return f'the file "{name}" is incomplete. Download it again.'
        except FileNotFoundError as error:
            path = Path(error.filename)
            # A container's link may lead to a path that only it has.
            is_seen = (
                path.is_absolute() and presence.is_folder(path.parent) and not path.is_symlink()
            )
            if is_seen or not is_mounted:
                fix = output.UNEXPANDED if name[0] in EXPANDED else "Check the path in `cmd`"
                return f'the file "{path}" does not exist. {fix}.'
        except gguf.NotGguf:
            return f'"{name}" is not a GGUF model. Check the path in `cmd`.'
        except (OSError, ValueError):
            pass
    return None


def bad_key_file(command: Flags) -> str | None:
    """llama-server takes the bytes as they are, so no client could send a key that is in UTF-16."""
    name = command.value(flags.API_KEY_FILE)
    # A pipe is left alone, as it can be read only once.
    if name and os.access(name, os.R_OK) and presence.is_file(Path(name)):
        try:
            Path(name).read_text(encoding="utf-8")
        except UnicodeDecodeError:
            return f'the key file "{name}" is not UTF-8 text. Save it as UTF-8.'
    return None


def _refused_flag(model: Model, command: Flags) -> str | None:
    """The program's own words for a flag that it refuses. It reads all, and exits at --version."""
    if next(refusals(command), None):
        argv = [*(word.replace(PORT, "1") for word in model.cmd), "--version"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            argv, env = programs.startable(argv, command.env)
            run = subprocess.run(
                argv, env=env, input=b"", capture_output=True, timeout=program.TIMEOUT
            )
            said = run.stderr.decode(errors="replace")
            if run.returncode and "invalid argument: " in said:
                return f"its command is refused. {failures.explain(said, output.FAILURES)}"
    return None


def warnings(model: Model, *, snapshots: bool) -> Iterator[str]:
    """A sentence for each thing in the command that is likely to go wrong."""
    command = program.inspect(model)
    if flags.mentions_llama(model):
        yield from refusals(command)
    yield from _other_port(model, command)
    if command.program:
        for flag in (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR):
            named = command.value(flag)
            for path in (
                gguf.shards(Path(named)) if named and not command.value(flags.HUB_REPO) else ()
            ):
                if not stamps([path])[0]:
                    fix = output.UNEXPANDED if str(path)[0] in EXPANDED else "Check the path"
                    yield f'the file "{path}" does not exist. {fix}'
        for listed in command.values(flags.SCALED_FILES):
            if any(Path(item).drive.endswith(":") for item in listed.split(",")):
                fix = "Write a path without a drive, such as \\models\\a.gguf:0.5"
                yield f'llama-server splits "{listed}" at every colon. {fix}'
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
