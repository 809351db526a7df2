"""What swapper adds to a llama-server's command: a slot folder, a key, and the size of its caches.

Settings go by variables where they can, as those pass through wrappers, and older builds die of
flags that they lack.
"""

from dataclasses import dataclass, replace

from swapper.config.types import Model
from swapper.engines import containers
from swapper.engines.launch import Launch, Setup, fill_in, uses_slot_dir
from swapper.engines.llama import flags, hub, in_container, memory_use, port_key, ram_cache, saving
from swapper.engines.llama.flags import Flags

DEFAULT_PORTS = (8080, 9931)  # of older and newer builds


@dataclass(frozen=True)
class Planned:
    launch: Launch
    variables: dict[str, str]  # that swapper has added
    is_ram_cache_off: bool
    container: str | None  # its name, if swapper has rewritten a command that runs one
    pulls_image: bool


def plan_start(model: Model, written: Flags, server: Flags, setup: Setup) -> Planned:
    """`server` is the best that is known of what `written` starts. It blocks."""
    launch = fill_in(model, setup, DEFAULT_PORTS if written.program else ())
    argv, added = list(launch.command.argv), {}
    # Without snapshots the server's own caching reuses more, so a doubtful one keeps that.
    can_save = setup.snapshots and saving.is_expected(model, server, has_saved=setup.has_saved)
    if can_save and flags.CACHE_IDLE_SLOTS.variable not in launch.command.env:
        added[flags.CACHE_IDLE_SLOTS.variable] = "0"  # or each request leaves little to save
    is_replaced = can_save and setup.can_write and not _needs_ram_cache(server, setup)
    size = 0 if setup.is_shared or is_replaced else ram_cache.size_within(server, setup.spare_ram)
    if size is not None:
        added[flags.CACHE_RAM.variable] = str(size)
        if flags.mentions_llama(model):  # what the command sets would beat the variable
            argv = ram_cache.with_size(argv, size)
    folder = setup.slot_dir if setup.snapshots else None
    if folder and written.program:
        argv += [flags.SLOT_SAVE_PATH.names[0], str(folder)]  # the last one given wins
    folder = None if uses_slot_dir(model) else folder
    if folder and not written.shows_everything:
        added[flags.SLOT_SAVE_VARIABLE] = str(folder)
    if setup.skips_warm_up and _may_skip_warm_up(written):
        argv.append(flags.NO_WARM_UP)
    in_image = in_container.variables_of_image(model)
    if port_key.may_add(model, written, in_image or {}):
        added[port_key.VARIABLE] = port_key.new_key()
    command = replace(launch.command, argv=argv, env={**launch.command.env, **added})
    container = None
    if in_container.run_to_rewrite(model):
        container = containers.name_for(command)
        passed = {k: v for k, v in added.items() if k != flags.SLOT_SAVE_VARIABLE}
        command = in_container.rewritten(command, container, passed, folder, setup.ram_dir)
    key = added.get(port_key.VARIABLE) or server.api_key() or written.api_key()
    launch = replace(launch, command=command, key=key)
    return Planned(
        launch, added, is_ram_cache_off=size == 0, container=container, pulls_image=in_image is None
    )


def _may_skip_warm_up(written: Flags) -> bool:
    """A projector's warm-up reserves its memory, which the first request may not."""
    is_able = written.shows_everything and flags.NO_WARM_UP in (written.options or ())
    return is_able and not (written.mentions("warmup") or written.may_have_projector)


def _needs_ram_cache(server: Flags, setup: Setup) -> bool:
    """Where files lack a model's checkpoints, only that cache keeps them when its slot is taken."""
    if server.is_recent_build or server.slots != 1:
        return False
    if setup.earlier:
        return setup.earlier.rewind_limit is not None
    files = memory_use.read_files(hub.with_files(server)) if server.options else None
    return bool(files and (files.model.recurrent or files.model.number("attention.sliding_window")))
