"""The key with which swapper closes a llama-server's port to all but itself. It blocks.

It travels in LLAMA_API_KEY, which no list of processes shows. llama-server takes that key in
addition to those of its flags. But it would replace a key that the user has put in that variable.
Where the command drops the variable, the server reads the key from its standard input instead.
"""

import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import replace

import psutil

from swapper.config.types import Model
from swapper.engines import scripts
from swapper.engines.llama import flags
from swapper.engines.llama.command import cleared_variables, in_container
from swapper.engines.llama.flags import Flags
from swapper.system.process import Command, family_of

VARIABLE = flags.API_KEY.variable
FROM_INPUT = (flags.API_KEY_FILE.names[0], "/dev/stdin")
_KEY_FLAGS = (flags.API_KEY, flags.API_KEY_FILE)


def new_key() -> str:
    return secrets.token_hex(24)


def may_add(model: Model, written: Flags, in_image: Mapping[str, str]) -> bool:
    """Whether the variable would reach the server, and replace no key of the user's.

    `in_image` are the variables of its container's image, if it has one.
    """
    if model.open_port or VARIABLE in scripts.text_of(model):
        return False
    if run := in_container.run_to_rewrite(model):
        is_set = in_image.get(VARIABLE) or run.variables(written.env).get(VARIABLE)
        return not is_set and in_container.can_pass_secrets(run)
    if scripts.starts_container(model):  # compose would prefer ours to the one in its .env file
        return False
    return not (written.env.get(VARIABLE) or flags.API_KEY.names[0][2:] in written.configured)


def must_pipe(model: Model, written: Flags) -> bool:
    """Whether the command drops the variable, and leaves a server here with no key at all."""
    if model.open_port or not written.runs_llama_here:
        return False
    if has_own_key(replace(written, env={})) or flags.API_KEY_FILE.variable in " ".join(model.cmd):
        return False
    return cleared_variables.drops(model.cmd, VARIABLE)


def piped(command: Command, written: Flags, key: str) -> Command:
    """The command with the key in a pipe, which no other user can read."""
    argv = cleared_variables.with_arguments(command.argv, written, FROM_INPUT)
    return replace(command, argv=argv, input=f"{key}\n")


def has_own_key(server: Flags) -> bool:
    return any(server.value(flag) for flag in _KEY_FLAGS)


def is_key_in_arguments(leader: int) -> bool:
    """Whether any of a command's processes has a key's flag, which shows even for another user."""
    names = {name for flag in _KEY_FLAGS for name in flag.names}
    for process in family_of(leader):
        with contextlib.suppress(psutil.Error):
            if names.intersection(map(flags.normalized, process.cmdline())):
                return True
    return False


def how_to_close(model: Model) -> str:
    """Advice for a llama-server that the key has not reached."""
    where = "where its container is defined"
    if not scripts.starts_container(model):
        where = "in the command, or in the script that starts it"
    return f"Give its llama-server a key in {VARIABLE}, {where}"
