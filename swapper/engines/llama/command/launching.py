"""What swapper adds to a llama-server's command: a slot folder, a key, and the size of its caches.

Settings go by variables where they can, as those pass through wrappers, and a build dies of a
flag that it lacks.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from swapper.config.types import Model
from swapper.engines import containers
from swapper.engines.launch import Launch, Setup, fill_in, uses_slot_dir
from swapper.engines.llama import flags, old_builds
from swapper.engines.llama.command import (
    cleared_variables,
    from_ollama,
    hub,
    identity,
    in_container,
    port_key,
    program,
    ram_cache,
    resolve,
    saving,
    wrapped,
)
from swapper.engines.llama.flags import Flags
from swapper.system.programs import as_argument

DEFAULT_PORTS = (9931, old_builds.DEFAULT_PORT)


@dataclass(frozen=True)
class Plan:
    """All that is settled about one start before its command runs."""

    model: Model
    launch: Launch
    server: Flags | None  # None where a wrapper hides it, and it has not been seen running
    command: Flags  # the server's flags, or else the command's as it is written
    variables: dict[str, str]  # that swapper has added
    added_key: str | None
    pipes_key: bool  # as the command drops its variable
    is_ram_cache_off: bool
    container: str | None  # its name, if swapper has rewritten a command that runs one
    pulls_image: bool
    inputs: wrapped.Stamps  # of the files that the command names
    made_at: int  # in nanoseconds, only to compare with files' times


def plan_start(model: Model, setup: Setup) -> Plan:
    """Work out the command to run. It blocks."""
    written = program.inspect(model)
    made_at = time.time_ns()
    server = resolve.server_of(model, written)
    known = server or written
    inputs = wrapped.stamps_of(identity.named_files(model, written))
    launch = fill_in(model, setup, DEFAULT_PORTS if written.program else ())

    # Without snapshots the server's own caching reuses more, so a doubtful one keeps that.
    can_save = setup.snapshots and saving.is_expected(model, known, has_saved=setup.has_saved)
    ram_cache_size = _ram_cache_size(known, setup, can_save=can_save)
    in_image = in_container.variables_of_image(model)
    pipes_key = port_key.must_pipe(model, written)
    adds_key = pipes_key or port_key.may_add(model, written, in_image or {})
    key = port_key.new_key() if adds_key else None
    # A command that uses the macro for its slot folder passes that on by itself.
    folder = setup.slot_dir if setup.snapshots and not uses_slot_dir(model) else None

    variables = {}
    if can_save and flags.CACHE_IDLE_SLOTS.variable not in launch.command.env:
        variables[flags.CACHE_IDLE_SLOTS.variable] = "0"  # or each request leaves little to save
    if ram_cache_size is not None:
        variables[flags.CACHE_RAM.variable] = str(ram_cache_size)
    if folder and not written.shows_everything:
        variables[flags.SLOT_SAVE_VARIABLE] = as_argument(folder)
    if key and not pipes_key:
        variables[port_key.VARIABLE] = key

    argv = _arguments(model, written, setup, launch.command.argv, ram_cache_size)
    command = replace(launch.command, argv=argv, env={**launch.command.env, **variables})
    if key and pipes_key:
        command = port_key.piped(command, written, key)
    container = None
    if in_container.run_to_rewrite(model):
        container = containers.name_for(command)
        passed = {k: v for k, v in variables.items() if k != flags.SLOT_SAVE_VARIABLE}
        command = in_container.rewritten(command, container, passed, folder, setup.ram_dir)
    launch = replace(
        launch,
        command=command,
        key=key or known.api_key() or written.api_key(),
        fingerprint=resolve.fingerprint(model, server),
    )
    return Plan(
        model=model,
        launch=launch,
        server=server,
        command=known,
        variables=variables,
        added_key=key,
        pipes_key=pipes_key,
        is_ram_cache_off=ram_cache_size == 0,
        container=container,
        pulls_image=in_image is None,
        inputs=inputs,
        made_at=made_at,
    )


def _arguments(
    model: Model, written: Flags, setup: Setup, given: Sequence[str], ram_cache_size: int | None
) -> list[str]:
    """The `given` words of the command, with the settings that go by flags."""
    argv = list(given)
    if setup.drops_translation:
        argv = from_ollama.without_translation(argv)
    if ram_cache_size is not None and flags.mentions_llama(model):
        argv = ram_cache.with_size(argv, ram_cache_size)  # its own flag would beat the variable
    if ram_cache_size is not None and _drops_ram_cache_size(model, written):
        argv += [flags.CACHE_RAM.names[-1], str(ram_cache_size)]
    if setup.snapshots and setup.slot_dir and written.program:
        argv += [flags.SLOT_SAVE_PATH.names[0], as_argument(setup.slot_dir)]  # the last one wins
    if setup.skips_warm_up and _may_skip_warm_up(written):
        argv.append(flags.NO_WARM_UP)
    return argv


def _drops_ram_cache_size(model: Model, written: Flags) -> bool:
    """Whether only a flag can set that size. No probe checks it where a command shows all."""
    is_known = written.shows_everything and flags.CACHE_RAM.names[-1] in (written.options or ())
    return is_known and cleared_variables.drops(model.cmd, flags.CACHE_RAM.variable)


def _ram_cache_size(server: Flags, setup: Setup, *, can_save: bool) -> int | None:
    """The MiB for the server's own cache of prompts. None leaves it as the command has it."""
    if setup.is_shared:
        return 0
    has_snapshots = can_save and setup.can_write  # which do the same job
    if has_snapshots and not old_builds.needs_ram_cache(hub.with_files(server), setup.earlier):
        return 0
    return ram_cache.size_within(server, setup.spare_ram)


def _may_skip_warm_up(written: Flags) -> bool:
    """Whether the warm-up may go. A projector's reserves memory, which a request may not."""
    is_able = written.shows_everything and flags.NO_WARM_UP in (written.options or ())
    return is_able and not (written.mentions("warmup") or written.may_have_projector)
