"""The command line. Each command's module is imported only when it runs, to start quickly."""

import gc
import importlib
import os
import sys
from argparse import Namespace

from swapper.cli import completion, environment, reading
from swapper.cli.commands import build_parser
from swapper.errors import CommandError, printable
from swapper.system import console
from swapper.system.storage import explain


def parse(words: list[str]) -> Namespace:
    return reading.read(build_parser(), words)


def _import(name: str) -> object:
    """Import a command's module, quickly.

    A fifth of the time would go to collecting garbage, and to httpx's own command line, which
    imports rich and click. httpx does without that module when it can't be imported.
    """
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    # SIGHUP asks `serve` to reload, and may come before that is ready for it.
    hangups: list[int] = []
    stop_noting = console.note_hangups(hangups)
    console.prepare()
    if completion.is_asked_for():
        completion.answer(build_parser())
    args = parse(sys.argv[1:])
    args.early_signals = hangups
    if args.runs != "serve:run":
        stop_noting()
    if args.runs is None:
        args.help_of.print_help(sys.stderr)
        sys.exit(2)
    environment.prepare()
    module, _, function = args.runs.partition(":")
    try:
        getattr(_import(f"swapper.cli.{module}"), function)(args)
        sys.stdout.flush()
    except CommandError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if console.is_broken_pipe(error):  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return
        if not isinstance(error.filename, str | os.PathLike):
            raise
        sys.exit(printable(explain(error)))
