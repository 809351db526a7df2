"""Commands as text, with the quotes of `sh`. Pure."""

import re
import shlex
from collections.abc import Iterable
from pathlib import PurePosixPath

# shlex differs in two ways that real configs lean on: it keeps the backslash of "\$", and it
# refuses an unclosed quote, which here takes the rest of the text.
_PIECE = re.compile(
    r"""(?P<space>\s+) | '(?P<single>[^']*)'? | "(?P<double>(?:[^"\\]|\\.?)*+)"?
      | \\(?P<escaped>.?) | (?P<bare>[^\s'"\\]+)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\\n])')

quote = shlex.quote
join = shlex.join


def split(text: str) -> tuple[str, ...]:
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup or ""
        if kind == "space":
            words.append([])
        elif kind == "double":
            words[-1].append(_ESCAPE_IN_QUOTES.sub(r"\1", piece[kind]))
        else:
            words[-1].append(piece[kind])
    return tuple("".join(pieces) for pieces in words if pieces)


def typed(argv: Iterable[str]) -> str:
    return shlex.join(argv)


def set_variable(name: str, value: str) -> str:
    return f"export {name}={quote(value)}"


def program_name(word: str) -> str:
    return PurePosixPath(word).name
