"""Tables and JSON for the terminal."""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from swapper.errors import printable

_COLOURS = {"ready": 32, "starting": 33, "draining": 33, "stopping": 33, "parked": 36, "failed": 31}
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """A model's text must not steer the terminal."""
    return _CONTROL.sub("", text)


def print_json(value: Any, *, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2, default=_from_struct))


def _from_struct(struct: object) -> Any:
    import msgspec  # only a command that has made a struct pays for this

    return msgspec.to_builtins(struct)


def _paint(text: str, code: int | None) -> str:
    plain = code is None or os.environ.get("NO_COLOR") or not sys.stdout.isatty()
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(heads), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join(
            _paint(cell, _COLOURS.get(cell) if head == "STATE" else None)
            + " " * (width - len(cell))
            for cell, width, head in zip(row, widths, heads, strict=True)
        ).rstrip()

    return "\n".join([_paint(line(cells[0]), 1), *map(line, cells[1:])])


def ask_yes(question: str, *, default: bool) -> bool:
    """No, where there is nobody to ask."""
    if not sys.stdin.isatty():
        return False
    print(
        f"{printable(question)} [{'Y/n' if default else 'y/N'}] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    answer = sys.stdin.readline()
    return default if answer == "\n" else answer.strip().lower() in ("y", "yes")
