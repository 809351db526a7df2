"""The variables in an EnvironmentFile, as systemd reads them. Pure.

That is not as a shell or a dotenv library does: `export` spoils a line, `$` is plain, a comment
needs a line of its own, and quotes count only at the start of a value or after other quotes.
"""

import re

_QUOTED = r"""[ \t]* (?: '([^']*)'? | "((?:\\.|[^"\\])*)"? )"""
_ENTRY = re.compile(
    rf"""[#;] (?:\\.|[^\n\r])*
    | (?P<name> \S[^=\n\r]*) (?: = (?P<quoted> (?:{_QUOTED})*) (?P<bare> (?:\\.|[^\n\r\\])*) )?""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def parse(text: str) -> dict[str, str]:
    variables = {}
    for entry in _ENTRY.finditer(text):
        name = (entry["name"] or "").rstrip()
        if entry["bare"] is not None and _NAME.fullmatch(name):
            variables[name] = _unquoted(entry["quoted"]) + _unescaped(entry["bare"])
    return variables


def _unquoted(text: str) -> str:
    value = ""
    for in_single, in_double in re.findall(_QUOTED, text, re.VERBOSE | re.DOTALL):
        value += in_single + re.sub(r'\\(["\\`$])|\\\n', r"\1", in_double)
    return value


def _unescaped(text: str) -> str:
    return re.sub(r"^[ \t]+|\\[\n\r]|\\(.)|[ \t]+\Z", r"\1", text)
