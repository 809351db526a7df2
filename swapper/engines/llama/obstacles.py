"""What is sure to stop a llama-server from loading. In doubt there is nothing. It blocks."""

import contextlib
import re
import subprocess
from pathlib import Path

from swapper.config.macros import PORT
from swapper.config.types import Model
from swapper.engines import failures
from swapper.engines.llama import flags, gguf, in_container, output, program
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.refused_flags import refusals

_DOWNLOAD = re.compile(r"-(hf\w*|m?mu|dr)|--.*(hf|url|docker).*|LLAMA_ARG_.*(HF|URL|DOCKER).*")


def find(model: Model) -> str | None:
    command = program.inspect(model)
    if command.shows_everything and command.program == model.cmd[0]:
        return _refused_flag(model, command) or _bad_file(command)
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
            is_seen = path.is_absolute() and path.parent.is_dir() and not path.is_symlink()
            if is_seen or not is_mounted:
                fix = output.UNEXPANDED if name[0] in "~$" else "Check the path in `cmd`"
                return f'the file "{path}" does not exist. {fix}.'
        except gguf.NotGguf:
            return f'"{name}" is not a GGUF model. Check the path in `cmd`.'
        except (OSError, ValueError):
            pass
    return None


def _refused_flag(model: Model, command: Flags) -> str | None:
    """The program has the last word: it reads its flags in order, and exits at --version."""
    if next(refusals(command), None):
        argv = [*(word.replace(PORT, "1") for word in model.cmd), "--version"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            run = subprocess.run(
                argv, env=command.env, input=b"", capture_output=True, timeout=program.TIMEOUT
            )
            said = run.stderr.decode(errors="replace")
            if run.returncode and "invalid argument: " in said:
                return f"its command is refused. {failures.explain(said, output.FAILURES)}"
    return None
