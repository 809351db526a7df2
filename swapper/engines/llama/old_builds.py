"""The habits of llama.cpp's builds before 1.0.0, such as 9222, and how swapper allows for each.

Once those builds have gone, this module goes whole, with each call of it. A feature that they only
lack is not here, as every server is asked whether it has that.

Four of their habits are met by what swapper does for every build:

- A request without `lora` changes the scales and keeps the old cache, so scales are always sent.
- A request that names its slot never gets a prompt from the RAM cache. Choosing slots without
  snapshots would evaluate over ten times the tokens, so the server chooses where it may.
- A failed save is answered with 200, so the reported size is compared with the file's.
- The server may exit without a word when another program has just taken its port, so the next
  port is tried if something listens on that one.
"""

import signal
from dataclasses import replace
from pathlib import Path

from swapper.engines.capabilities import Capabilities
from swapper.engines.failures import ACCESS_VIOLATION
from swapper.engines.llama import flags, gguf
from swapper.engines.llama.flags import Flags

DEFAULT_PORT = 8080
NO_SLOTS_WITH_PROJECTOR = (
    "with --mmproj, this llama.cpp can't save slots. Use version 1.0.0 or later"
)
NO_SLOT_FOLDER_VARIABLE = "this llama.cpp takes its slot folder only as a flag"


def is_old(server: Flags) -> bool:
    """Whether the program's help shows an old build, by having no variable for the slot folder.

    No help tells of the other habits, so this only guides a start, and the server is still tried.
    """
    if server.options is None:
        return False
    option = server.options.get(flags.SLOT_SAVE_PATH.names[0])
    return option is None or flags.SLOT_SAVE_VARIABLE not in option.description


def _may_be_old(server: Flags) -> bool:
    return server.options is None or is_old(server)


# Planning a start


def refuses_to_save(server: Flags) -> bool:
    """An old build saves no slots once it has loaded a projector."""
    return is_old(server) and bool(server.value(flags.PROJECTOR))


def may_refuse_to_save(server: Flags) -> bool:
    """Whether `refuses_to_save` may turn out true of a hidden build or a fetched projector."""
    return _may_be_old(server) and server.may_have_projector


def slot_folder_arguments(folder: str) -> list[str]:
    """The words for a container's server, as an old build ignores the slot folder's variable."""
    return [flags.SLOT_SAVE_PATH.names[0], folder]


def needs_ram_cache(server: Flags, earlier: Capabilities | None) -> bool:
    """Whether only the server's RAM cache keeps its checkpoints when its one slot is taken.

    An old build's files hold no checkpoints. `earlier` is of the model's last process. It blocks.
    """
    if not _may_be_old(server) or server.slots != 1:
        return False
    if earlier:
        return earlier.rewind_limit is not None
    path = server.value(flags.MODEL)
    if not (path and is_old(server)):
        return False
    header = gguf.header_if_readable(Path(path))
    return bool(header and (header.recurrent or header.number("attention.sliding_window")))


# Sizing the context


def may_have_run_out(server: Flags, output: str, exit_code: int | None) -> bool:
    """Whether a load may have failed for want of memory, though its output doesn't say so.

    An old build crashes when it can't make its context, at times before it has logged the cause.
    """
    has_crashed = exit_code in (-signal.SIGSEGV, 128 + signal.SIGSEGV, ACCESS_VIOLATION)
    return has_crashed and is_old(server) and "failed to create context" not in output


def divides_trained_context(server: Flags) -> bool:
    """Where -c is unset, an old build's slots share the trained context, and don't each get it.

    No help says so, but that changed when the limit for each slot came.
    """
    return server.options is not None and flags.CONTEXT_PER_SLOT.names[0] not in server.options


def caps_stretched_context(server: Flags) -> bool:
    """An old build gives no slot more than the trained context, even where YaRN stretches that."""
    return is_old(server)


# Working with a running server


def with_crowded_windows(found: Capabilities) -> Capabilities:
    """An old build saves windows without checkpoints, and idle ones can fill a shared pool."""
    return replace(found, needs_idle_slots_erased=bool(found.pool and found.rewind_limit))


def prompt_before_rewind(tokens: list[int]) -> list[int]:
    """The tokens with a wrong last one, which clears a checkpoint that holds exactly them.

    An old build aborts on such a checkpoint, and where they fall depends on the rest of the batch.
    """
    wrong = 0 if tokens[-1] else 1
    return [*tokens[:-1], wrong]
