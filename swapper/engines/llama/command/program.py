"""What a llama.cpp program says that it accepts. Asking it blocks."""

import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from swapper.config.types import Model
from swapper.engines.llama.command import config_files
from swapper.engines.llama.flags import API_KEY, Flags, Option
from swapper.system import programs
from swapper.system.process import Command
from swapper.system.storage import stamps

TIMEOUT = 20
INSTALL_HINT = (
    f"Install it with `swapper engine install`, `{programs.PACKAGE_MANAGER} install llama.cpp` or "
    "`conda install -c conda-forge llama.cpp`, or put your own build on PATH"
)
_NAMES = re.compile(r"^(-[\w.-]+(?:, +-[\w.-]+)*)(.*(?:\n {8}.*)*)", re.MULTILINE)
_DESCRIPTION_COLUMN = 40


def inspect(model: Model) -> Flags:
    """The command's flags, with what its program accepts and what `config.ini` files add."""
    return described(Flags.of(model))


def described(command: Flags) -> Flags:
    if not command.runs_llama_here:
        return command
    program = binary(command.program or command.shell_program or "", command.env)
    options = options_of([program, *command.subcommand], command.env) if program else None
    texts = config_files.read(command.env)
    if texts and program and options:  # a build that reads them is stopped by a broken one
        reads_them = _help(_cache_key([program, *command.subcommand], command.env), "[[[") is None
        texts = texts if reads_them else ()
    configured = config_files.settings(texts)
    return replace(command, options=options, config_texts=texts, configured=configured)


def installed_server() -> tuple[str, ...]:
    """The words that start the installed server. llama.cpp's own installer gives only `llama`."""
    only_llama = programs.find("llama") and not programs.find("llama-server")
    return ("llama", "serve") if only_llama else ("llama-server",)


def chat_page_command(port: int) -> Command:
    """A server with no model, which gives its chat page to anyone and all else only by key."""
    argv = [*installed_server(), "--host", "127.0.0.1", "--port", str(port)]
    return Command(argv, {API_KEY.variable: secrets.token_hex(24)})


def how_to_install(name: str) -> str | None:
    if name.lower().removesuffix(".exe") == "llama-server" and programs.find("llama"):
        return "Write `llama serve` in its place, which is on PATH"
    return INSTALL_HINT if "llama-server" in name else None


def binary(name: str, env: Mapping[str, str]) -> str | None:
    """A program's path, unless it is a script: one that ignores `--help` would start a model."""
    path = programs.find(name, env)
    if path is None or not os.access(path, os.R_OK):
        return None
    return None if programs.is_script(path) else path


def options_of(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, Option] | None:
    """A program's options, by each of their names. None if it doesn't say."""
    try:
        return _options(_cache_key(argv, env))
    except (OSError, subprocess.SubprocessError):
        return None


def parse_help(text: str) -> dict[str, Option]:
    options: dict[str, Option] = {}
    for names, rest in _NAMES.findall(text):
        # The names of its values follow a flag; a long row's description is on the next line.
        row = rest.partition("\n")[0]
        room = _DESCRIPTION_COLUMN - len(names)
        values = row[:room] if room > 2 and row[:room].endswith("  ") else row
        count = len(re.sub(r"\[.*\]|<.*>|\{.*\}", "X", values).split())
        spellings = re.split(r", +", names)
        description = " ".join(rest[len(values) :].split())
        options |= dict.fromkeys(spellings, Option(count, description, max(spellings, key=len)))
    return options


_Program = tuple[tuple[str, ...], tuple[tuple[str, str], ...], object]  # argv, variables, stamp


def _cache_key(argv: Sequence[str], env: Mapping[str, str]) -> _Program:
    """What a program's help depends on, less llama.cpp's variables: a wrong one would stop it."""
    variables = tuple(item for item in env.items() if not item[0].startswith("LLAMA_"))
    return tuple(argv), variables, tuple(stamps([Path(argv[0])]))


@lru_cache(maxsize=128)
def _help(program: _Program, config: str) -> str | None:
    with tempfile.TemporaryDirectory(prefix="swapper-") as folder:
        argv = [*program[0], "--help"]
        env = {**dict(program[1]), programs.SETTINGS_VARIABLE: folder}
        file = Path(folder, config_files.NAME)
        file.parent.mkdir()
        file.write_text(config, "utf-8")
        run = subprocess.run(argv, env=env, input=b"", capture_output=True, timeout=TIMEOUT)
    return None if run.returncode else run.stdout.decode(errors="replace").replace("\r\n", "\n")


@lru_cache(maxsize=64)
def _options(program: _Program) -> dict[str, Option] | None:
    options = parse_help(_help(program, "") or "")
    return options if "--ctx-size" in options else None
