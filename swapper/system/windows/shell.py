"""Commands as text: as programs split them, and as cmd.exe and PowerShell read them. Pure."""

import errno
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import PureWindowsPath

# A drive, or a URL's scheme: the rest of a URL would be looked for on the network, as //host/share.
PATH_START = r"(?:(?:\\\\\?\\)?[A-Za-z]:(?=[\\/])|\w+:(?=//))?"
EXPANDED = "~$%"  # what a shell would expand at the start of a path
NAME = "PowerShell"
CONTINUED = " `\n"
SCRIPT_ARGUMENTS = "@args"

_PIECE = re.compile(r'(?P<space>[ \t\r\n]+)|(?P<backslashes>\\*)(?P<quotes>"+)|\\+|[^ \t\r\n"\\]+')
_BEFORE_QUOTE_OR_END = re.compile(r'(\\*)("|\Z)')
_NEEDS_NO_QUOTES = re.compile(r'[^\s"#][^\s"]*(?<!\\)')  # a config takes a last \ to join lines
_CMD_WORD = re.compile(r'(?:"[^"]*"?|[^\s"&|])+|[&|]')
_POWERSHELL_WORD = re.compile(r"""(?:"[^"]*"?|'[^']*'?|[^\s"';&|])+|[;&|\n]""")
_POWERSHELL_STRING = re.compile(r"""'([^']*)'?|"([^"]*)"?""")
_PLAIN_IN_BATCH = re.compile(r"[\w#$*+./:?@\\-]+")
_OPERATOR = re.compile(r"[&|<>^()]")
# PowerShell breaks a flag in two at a dot or a colon.
_BARE_IN_POWERSHELL = re.compile(r"--?[A-Za-z][\w-]*|-?\d+|[\w./\\][\w./\\:=+-]*")
_PATH_IN_SINGLE_QUOTES = re.compile(r"'([A-Za-z]:|\.\.?)[\\/]")
_PROGRAM_WITH_SPACES = re.compile(r"(?i)[a-z]:[\\/][^ ]*( [^ :/.-][^ :]*)+?[\\/][^ :]+\.exe\b")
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


def _in_quotes(word: str, quote_as: str = '\\"') -> str:
    """The word in double quotes, with each of its own written as `quote_as`."""

    def escaped(found: re.Match[str]) -> str:
        return found[1] * 2 + found[2].replace('"', quote_as)

    return f'"{_BEFORE_QUOTE_OR_END.sub(escaped, word)}"'


def join(argv: Iterable[str]) -> str:
    return " ".join(word if _NEEDS_NO_QUOTES.fullmatch(word) else _in_quotes(word) for word in argv)


def batch_line(script: str, arguments: Sequence[str]) -> str:
    """What cmd.exe must read to run the script with the arguments as text. Raises OSError."""
    if any("\n" in word or "\r" in word for word in arguments):
        cause = "a batch file can't be given an argument with a line break. Put it on one line"
        raise OSError(errno.EINVAL, cause)
    return " ".join([f'"{script}"', *map(_for_batch, arguments)])


def _for_batch(word: str) -> str:
    """Every program reads \\" as a quote, but for cmd.exe it ends the quoted part.

    Where that would bare an operator, a quote is doubled, which current C runtimes read too.
    """
    if _PLAIN_IN_BATCH.fullmatch(word):
        return word
    parts = word.split('"')
    is_balanced = len(parts) % 2 == 1
    if is_balanced and not any(map(_OPERATOR.search, parts[1::2])):
        return _in_quotes(word)
    return _in_quotes(word, quote_as='""')


def program_name(word: str) -> str:
    """A program's name as Linux would have it: in lower case, and without `.exe`."""
    return PureWindowsPath(word).name.lower().removesuffix(".exe")


def variable_name(name: str) -> str:
    """`Path` is `PATH` here, and `os.environ` has each name in capitals."""
    return name.upper()


def wrapped_commands(argv: Sequence[str]) -> list[tuple[str, ...]]:
    """The words of each command that `cmd /c` or `powershell -Command` is given to run."""
    name = program_name(argv[0]) if argv else ""
    if name == "cmd":
        script = _after(argv, "/[ck]")
        line = script[0] if len(script) == 1 else join(script)
        return _commands(_CMD_WORD.findall(line), lambda word: word.replace('"', ""))
    if name in ("powershell", "pwsh"):
        script = _after(argv, "[-/]c(om(mand)?)?")
        if len(_after(argv, "[-/]f(ile)?")) > len(script):  # what follows is that file's
            return []
        line = " ".join(script).replace("`\n", " ")
        words = _POWERSHELL_WORD.findall(line)
        return _commands(words, lambda word: _POWERSHELL_STRING.sub(r"\1\2", word))
    return []


def slips(argv: Sequence[str]) -> list[str]:
    """A sentence for each habit of the shells that doesn't work in a command that none reads."""
    if not argv or wrapped_commands(argv) or program_name(argv[0]) == "wsl":
        return []
    found = [
        f"{mark} continues a line only in a shell, and is an argument here. Remove it"
        for mark in "^`"
        if mark in argv
    ]
    if any(map(_PATH_IN_SINGLE_QUOTES.match, argv)):
        found.append("single quotes become part of a path here. Use double quotes")
    program = _PROGRAM_WITH_SPACES.match(" ".join(argv))
    if program and not PureWindowsPath(argv[0]).suffix and " " not in argv[0]:
        found.append(f'a space ends the name of the program. Write "{program[0]}" with the quotes')
    return found


def _after(argv: Sequence[str], switch: str) -> Sequence[str]:
    found = (at for at, word in enumerate(argv) if re.fullmatch(switch, word, re.IGNORECASE))
    return argv[next(found, len(argv)) + 1 :]


def _commands(words: list[str], unquote: Callable[[str], str]) -> list[tuple[str, ...]]:
    runs = groupby(words, lambda word: word in (";", "&", "|", "\n"))
    return [tuple(map(unquote, run)) for is_separator, run in runs if not is_separator]


def quote(word: str) -> str:
    return word if _BARE_IN_POWERSHELL.fullmatch(word) else _string(word)


def typed(argv: Iterable[str]) -> str:
    line = " ".join(map(quote, argv))
    return f"& {line}" if line.startswith("'") else line  # or PowerShell would just print it


def value_of(variable: str) -> str:
    return f'"$env:{variable}"'


def set_variable(name: str, value: str, *, is_variable: bool = False) -> str:
    """With `is_variable`, the value is the name of the variable to copy."""
    return f"$env:{name} = {value_of(value) if is_variable else _string(value)}"


def write_file(name: str, text: str) -> str:
    """The text must be ASCII, with no line that begins with a letter or a quote."""
    return f"Set-Content -Encoding ascii -LiteralPath {quote(name)} -Value @'\n{text}\n'@"


def remove_folders(folders: Iterable[str]) -> str:
    return f"Remove-Item -Recurse -LiteralPath {', '.join(map(_string, folders))}"


def _string(text: str) -> str:
    return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", text) + "'"
