"""Commands as text: as Windows programs split them, and as PowerShell reads them. Pure."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

_PIECE = re.compile(r'(?P<space>[ \t\r\n]+)|(?P<backslashes>\\*)(?P<quotes>"+)|\\+|[^ \t\r\n"\\]+')
_BEFORE_QUOTE_OR_END = re.compile(r'(\\*)("|\Z)')
_NEEDS_NO_QUOTES = re.compile(r'[^\s"#][^\s"]*(?<!\\)')  # a config takes a last \ to join lines
# PowerShell breaks a flag in two at a dot or a colon.
_BARE_IN_POWERSHELL = re.compile(r"--?[A-Za-z][\w-]*|-?\d+|[\w./\\][\w./\\:=+-]*")
_SINGLE_QUOTES = re.compile("['\u2018-\u201b]")  # PowerShell takes the curly ones for quotes too


def split(text: str) -> tuple[str, ...]:
    """Only double quotes group, and a backslash is plain unless a quote follows it."""
    words: list[list[str]] = [[]]
    is_quoted = False
    for piece in _PIECE.finditer(text):
        if piece["quotes"]:
            plain, is_quoted = _read_quotes(piece["backslashes"], piece["quotes"], is_quoted)
            words[-1].append(plain)
        elif piece["space"] and not is_quoted:
            words.append([])
        else:
            words[-1].append(piece[0])
    return tuple("".join(pieces) for pieces in words if pieces)


def _read_quotes(backslashes: str, quotes: str, is_quoted: bool) -> tuple[str, bool]:
    """The text that a run of quotes stands for, and whether what follows it is in quotes."""
    pairs, escaped = divmod(len(backslashes), 2)
    plain = "\\" * pairs + '"' * escaped
    left = len(quotes) - escaped
    if left == 0:
        return plain, is_quoted
    if not is_quoted:
        left -= 1
    doubled, closing = divmod(left, 2)  # in quotes, two stand for one
    return plain + '"' * doubled, not closing


def in_quotes(word: str, quote_as: str = '\\"') -> str:
    """The word in double quotes, with each of its own written as `quote_as`."""

    def escaped(found: re.Match[str]) -> str:
        return found[1] * 2 + found[2].replace('"', quote_as)

    return f'"{_BEFORE_QUOTE_OR_END.sub(escaped, word)}"'


def join(argv: Iterable[str]) -> str:
    return " ".join(word if _NEEDS_NO_QUOTES.fullmatch(word) else in_quotes(word) for word in argv)


def quote(word: str) -> str:
    return word if _BARE_IN_POWERSHELL.fullmatch(word) else _string(word)


def typed(argv: Iterable[str]) -> str:
    line = " ".join(map(quote, argv))
    return f"& {line}" if line.startswith("'") else line  # or PowerShell would just print it


def set_variable(name: str, value: str) -> str:
    return f"$env:{name} = {_string(value)}"


def _string(text: str) -> str:
    return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", text) + "'"


def program_name(word: str) -> str:
    """A program's name as Linux would have it: in lower case, and without `.exe`."""
    return PureWindowsPath(word).name.lower().removesuffix(".exe")
