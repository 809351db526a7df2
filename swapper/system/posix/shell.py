"""Commands as text, with the quotes of `sh`. Pure."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

# shlex differs in two ways that real configs lean on: it keeps the backslash of "\$", and it
# refuses an unclosed quote, which here takes the rest of the text.
_PIECE = re.compile(
    r"""(?P<space>\s+) | '(?P<single>[^']*)'? | "(?P<double>(?:[^"\\]|\\.?)*+)"?
      | \\(?P<escaped>.?) | (?P<bare>[^\s'"\\]+)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\\n])')

PATH_START = ""  # a pattern for the start of a path, in which a colon separates nothing
EXPANDED = "~$"  # what a shell would expand at the start of a path
NAME = "a shell"
CONTINUED = " \\\n"
SCRIPT_ARGUMENTS = '"$@"'

quote = shlex.quote
join = shlex.join
typed = shlex.join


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


def program_name(word: str) -> str:
    return PurePosixPath(word).name


def variable_name(name: str) -> str:
    return name


def wrapped_commands(argv: Sequence[str]) -> list[tuple[str, ...]]:
    """The commands that are given to a shell other than `sh`. This system has none."""
    return []


def slips(argv: Sequence[str]) -> list[str]:
    """Quotes and continued lines mean in a command what they do in the shell."""
    return []


def value_of(variable: str) -> str:
    return f'"${variable}"'


def set_variable(name: str, value: str, *, is_variable: bool = False) -> str:
    """With `is_variable`, the value is the name of the variable to copy."""
    return f"export {name}={value_of(value) if is_variable else quote(value)}"


def write_file(name: str, text: str) -> str:
    """The text must be ASCII, with no line that begins with a letter or a quote."""
    return f"cat > {quote(name)} <<'END'\n{text}\nEND"


def remove_folders(folders: Iterable[str]) -> str:
    return typed(["rm", "-r", *folders])
