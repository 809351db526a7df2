"""Splitting `cmd` into arguments, exactly as llama-swap does. No shell is involved."""

import re
from collections.abc import Sequence
from pathlib import Path

# shlex differs in two ways that real configs lean on: it keeps the backslash of "\$", and it
# refuses an unclosed quote, which here takes the rest of the text.
SHELLS = ("sh", "bash", "dash", "zsh")
_PIECE = re.compile(
    r"""(?P<space>\s+) | '(?P<single>[^']*)'? | "(?P<double>(?:[^"\\]|\\.?)*+)"?
      | \\(?P<escaped>.?) | (?P<bare>[^\s'"\\]+)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\\n])')


def drop_comment_lines(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))


def split_command(text: str) -> tuple[str, ...]:
    lines = [
        line.strip()[:-1] + " " if line.rstrip().endswith("\\") else line
        for line in drop_comment_lines(text).split("\n")
    ]
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer("\n".join(lines)):
        kind = piece.lastgroup or ""
        if kind == "space":
            words.append([])
        elif kind == "double":
            words[-1].append(_ESCAPE_IN_QUOTES.sub(r"\1", piece[kind]))
        else:
            words[-1].append(piece[kind])
    return tuple("".join(pieces) for pieces in words if pieces)


def shell_script(argv: Sequence[str]) -> str | None:
    """What `sh -c` is given to run, if the command is that."""
    is_shell = len(argv) > 2 and Path(argv[0]).name in SHELLS
    return argv[2] if is_shell and re.fullmatch(r"-\w*c", argv[1]) else None
