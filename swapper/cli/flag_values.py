"""The values of flags. Where the config has the same setting, a flag takes what that takes."""

import math
import re
import time
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection
from datetime import datetime
from typing import TypeVar

from swapper.cli import suggestions
from swapper.cli.parser import Parser
from swapper.errors import printable

Value = TypeVar("Value")
HIGHEST_PORT = 65535


def _parsed(parse: Callable[[str], Value], text: str) -> Value:
    """argparse would replace a ValueError's message with one of its own."""
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentTypeError(printable(f"{error}.")) from None


def context(text: str) -> int:
    """It also takes a number that is too small for the config, as scripts may give one."""
    from swapper.config.values import parse_context

    if re.fullmatch(r"[1-9][0-9]{0,2}", text):
        return int(text)
    return _parsed(parse_context, text)


def period(text: str) -> str:
    """A duration for the server, also from the date or time at which the period begins."""
    if re.fullmatch(r"[0-9.]+", text):
        raise ArgumentTypeError(f'"{text}" has no unit. Write it like 24h or 7d.')
    if not re.match(r"[0-9]{4}-", text):
        return text
    try:
        seconds = time.time() - datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        problem = f'"{text}" is not a date. Write it like 2026-03-31.'
        raise ArgumentTypeError(printable(problem)) from None
    if seconds < 0:
        raise ArgumentTypeError(printable(f'"{text}" is in the future.'))
    return f"{math.ceil(seconds)}s"


def address(text: str) -> str:
    from swapper.config.values import parse_address

    return _parsed(parse_address, text)


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise ArgumentTypeError(printable(f'"{text}" is not a count. Write digits, like 20.'))
    return int(text)


def port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 6 and int(text) <= HIGHEST_PORT):
        fix = f"Write a number up to {HIGHEST_PORT}, or give a whole address with --listen"
        raise ArgumentTypeError(printable(f'"{text}" is not a port. {fix}.'))
    return int(text)


def add_choice(command: Parser, name: str, choices: Collection[str], summary: str) -> None:
    """Add an argument that takes one of some words, in any case, and suggests one for a slip."""

    def checked(word: str) -> str:
        if word.lower() not in choices:
            meant = suggestions.mistyped(word, choices)
            if meant and not name.startswith("-"):
                meant = f"{command.prog} {meant}"
            command.refuse_word(word, choices, f"Did you mean `{meant}`?" if meant else "")
        return word.lower()

    command.add_argument(name, type=checked, choices=choices, help=summary)
