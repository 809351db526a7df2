"""Splitting `cmd` into arguments, exactly as llama-swap does. No shell is involved."""

import re
from collections.abc import Sequence

from swapper.system import shell

SHELLS = ("sh", "bash", "dash", "zsh")


def drop_comment_lines(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))


def _without_continuations(text: str) -> str:
    """The text less its comment lines, and less the backslashes that join its lines."""
    lines = [
        line.strip()[:-1] + " " if line.rstrip().endswith("\\") else line
        for line in drop_comment_lines(text).split("\n")
    ]
    return "\n".join(lines)


def split_command(text: str) -> tuple[str, ...]:
    return shell.split(_without_continuations(text))


def split_script(text: str) -> tuple[str, ...]:
    """The words of what `sh -c` is given, which has the same quotes on every system."""
    return shell.split_script(_without_continuations(text))


def shell_script(argv: Sequence[str]) -> str | None:
    """What `sh -c` is given to run, if the command is that."""
    is_shell = len(argv) > 2 and shell.program_name(argv[0]) in SHELLS
    return argv[2] if is_shell and re.fullmatch(r"-\w*c", argv[1]) else None


def shell_words(argv: Sequence[str]) -> tuple[str, ...] | None:
    """The words that a shell of any kind is given to run, if the command is one."""
    if (script := shell_script(argv)) is not None:
        return split_script(script)
    return tuple(word for command in shell.wrapped_commands(argv) for word in command) or None


def slips(argv: Sequence[str]) -> list[str]:
    """A sentence for each thing that a shell would have read otherwise."""
    return shell.slips(argv)


def variable_name(name: str) -> str:
    """A variable's name as this system's environment has it."""
    return shell.variable_name(name)


def path_pattern(separators: str) -> re.Pattern[str]:
    """Matches each path in a list such as `a.gguf:0.5,b.gguf:1`, with its drive if it has one."""
    return re.compile(f"{shell.PATH_START}[^{separators}]+")
