"""The key with which swapper closes a llama-server's port to all but itself. It blocks.

It travels in LLAMA_API_KEY, which no list of processes shows. llama-server takes that key in
addition to those of its flags. But it would replace a key that the user has put in that variable.
"""

import contextlib
import secrets
from collections.abc import Mapping

import psutil

from swapper.config.types import Model
from swapper.engines import scripts
from swapper.engines.llama import flags
from swapper.engines.llama.command import in_container
from swapper.engines.llama.flags import Flags
from swapper.system.process import family_of

VARIABLE = flags.API_KEY.variable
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


def has_own_key(server: Flags) -> bool:
    return any(server.value(flag) for flag in _KEY_FLAGS)


def is_key_in_arguments(leader: int) -> bool:
    """Of any of a command's processes. They show even where a process is another user's."""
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
