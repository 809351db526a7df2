"""From the words of a command line to its arguments, also in orders that argparse doesn't take."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from swapper import __version__
from swapper.cli import llama_swap_flags
from swapper.cli.parser import Parser
from swapper.errors import CommandError, printable
from swapper.system import console

_TOP_FLAGS = ("-h", "--help", "-v", "-V", "--version")
# The arguments that take any number of words, with the type of each word.
_LISTS = {"paths": Path, "prompt": str, "names": str, "ids": str}


def read(top: Parser, words: list[str]) -> Namespace:
    """Flags with no command mean `serve`, as they do to llama-swap. It exits for a mistake."""
    end = words.index("--") if "--" in words else len(words)
    literal = words[end:]
    try:
        words = llama_swap_flags.respelled(words[:end])
    except CommandError as error:
        top.exit(2, f"{error}\n")
    if words and words[0].startswith("-") and words[0] not in _TOP_FLAGS:
        if "-version" in words:
            print(f"version: {__version__} (unknown), built at unknown")
            sys.exit(0)
        start = _start_of_command(top, words)
        if start is None:
            return _read_llama_swaps(top, words, literal)
        words = [*words[start:], *words[:start]]
    return _read_command(top, _with_help_first(top, words), literal)


def _start_of_command(top: Parser, words: list[str]) -> int | None:
    """Where a command's name follows flags, as in `swapper --url URL status`."""
    args, rest = top.commands["serve"].parse_known_args([w for w in words if w not in _TOP_FLAGS])
    unclaimed = [*map(str, args.paths), *rest]
    if all(map(os.path.lexists, unclaimed)):  # a folder may be called `models`
        return None
    names = (word for word in unclaimed if word in top.commands)
    return next((words.index(name) for name in names if name in words), None)


def _read_llama_swaps(top: Parser, words: list[str], literal: list[str]) -> Namespace:
    serve = top.commands["serve"]
    if serve.parse_known_args(words)[1][:1] == words[:1]:  # nothing shows that `serve` was meant
        top.refuse_extra(words[:1], [*top.flags(), *serve.flags()])
    args = _read_command(top, ["serve", *words], literal)
    args.as_llama_swap = True
    return args


def _with_help_first(top: Parser, words: list[str]) -> list[str]:
    """`swapper models help load` is `swapper help models load`."""
    if words[1:2] == ["help"] and top.find(words[:1]).commands:
        return ["help", words[0], *words[2:]]
    return words


def _read_command(top: Parser, words: list[str], literal: list[str]) -> Namespace:
    """argparse takes only those words of a list that stand together, so this adds the others."""
    command = top.find(words)
    args, rest = top.parse_known_args([*words, *literal])
    many = next((name for name in _LISTS if hasattr(args, name)), None)
    if "--" in rest:
        rest.remove("--")
    flags = [word for word in rest if _is_flag(word) and word not in literal]
    if flags or (rest and many is None):
        command.refuse_extra(flags or rest, command.flags())
    if rest and many:
        setattr(args, many, [*getattr(args, many), *map(_LISTS[many], rest)])
    try:
        _interpret_paths(args)
    except ValueError as error:
        command.exit(2, printable(f"{error}.") + "\n")
    if hasattr(args, "listen"):
        args.listen = _address(command, args)
    return args


def _interpret_paths(args: Namespace) -> None:
    for name, value in vars(args).items():
        if isinstance(value, Path):
            setattr(args, name, console.path_meant(value))
    if hasattr(args, "paths"):
        args.paths = [path for typed in args.paths for path in console.paths_meant(typed)]


def _is_flag(word: str) -> bool:
    """As argparse tells it: a prompt may begin with a dash."""
    return word.startswith("-") and " " not in word


def _address(command: Parser, args: Namespace) -> str | None:
    """The one address that --listen, or --host and --port, have given."""
    if args.host is None and args.port is None:
        return args.listen or getattr(args, "default_address", None)
    if args.listen:
        command.error("--listen has both a host and a port, so leave out --host and --port")
    host = (args.host or "127.0.0.1").strip("[]")
    if host.count(":") == 1 or "/" in host:
        command.error("--host takes only a name or an IP address. For more, use --listen")
    if ":" in host:
        host = f"[{host}]"
    port = 8080 if args.port is None else args.port
    return f"{host}:{port}"
