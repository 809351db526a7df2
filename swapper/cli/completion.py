"""Completion in a shell. Its script runs swapper at each Tab, and argcomplete answers.

Every command imports this module, so it imports the rest only when it needs it.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from swapper.errors import CommandError

SHELLS = ("bash", "zsh", "fish", "powershell")
BACKENDS = ("cuda", "vulkan", "rocm", "sycl", "metal", "cpu")
SERVER_TIMEOUT = 1.0


def print_script(args: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["swapper"], shell=args.shell))


def is_asked_for() -> bool:
    return "_ARGCOMPLETE" in os.environ


def answer(parser: ArgumentParser) -> None:
    """Give the shell its completions, and exit."""
    import argcomplete

    argcomplete.autocomplete(parser, always_complete_options=False)


def model_names(parsed_args: Namespace, **_: object) -> dict[str, str]:
    """The running server's models, or else the pulled ones.

    It reads no config, as that runs the programs which the config names, and a Tab must not.
    """
    from swapper.cli.client import Client

    try:
        listed = Client(parsed_args.url).ask("GET", "/v1/models", timeout=SERVER_TIMEOUT).data
        return _undescribed(model.id for model in listed)
    except CommandError:
        return pulled_names()


def pulled_names(**_: object) -> dict[str, str]:
    from swapper.models import pulled

    return _undescribed(record.name for record in pulled.read_all())


def backends(**_: object) -> dict[str, str]:
    return _undescribed(BACKENDS)


def help_topics(parsed_args: Namespace, **_: object) -> dict[str, str]:
    return _undescribed(parsed_args.top.find(parsed_args.topic or ()).commands)


def _undescribed(names: Iterable[str]) -> dict[str, str]:
    """For a plain list, zsh and fish would show the argument's help beside each name."""
    return {name: "" for name in names if name.isprintable()}
