"""What is known of the llama-server that one start has brought up. Everything here blocks."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import httpx

from swapper.engines import scripts
from swapper.engines.access import Keys
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.llama import flags
from swapper.engines.llama.command import (
    checks,
    hub,
    identity,
    in_container,
    port_key,
    processes,
    program,
    resolve,
    wrapped,
)
from swapper.engines.llama.command.launching import Plan
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.server.hidden import Hidden
from swapper.system.process import family_of


@dataclass(frozen=True)
class Sighting:
    plan: Plan
    started: ReadyProcess
    server: Flags | None  # None where a wrapper hides it
    command: Flags  # the server's flags, or else the command's as it is written
    fingerprint: str  # of the command and its files, with what has been seen
    is_among_processes: bool = False  # it was found among those of a command that hides it
    lost_variables: frozenset[str] = frozenset()  # that swapper added, and that command kept back

    @classmethod
    def as_planned(cls, plan: Plan, started: ReadyProcess) -> "Sighting":
        """Take the server for what the plan expects, with no look at it. This doesn't block."""
        return cls(plan, started, plan.server, plan.command, plan.launch.fingerprint)

    @classmethod
    def behind_wrapper(cls, plan: Plan, started: ReadyProcess) -> "Sighting":
        """Look for the server among the command's processes, and note it for the next start."""
        model = plan.model
        process = wrapped.find(started.pid, httpx.URL(started.url).port)
        server: Flags | None
        lost: frozenset[str] = frozenset()
        if process:
            lost = frozenset(name for name, _ in plan.variables.items() - process.env.items())
            process = process.without(_added_variables(plan))
            if plan.pipes_key:
                process = process.without_argument(port_key.FROM_INPUT)
            wrapped.remember(model, process, plan.inputs)
            server = program.described(process.flags())
        else:
            wrapped.forget(model)
            server = resolve.server_of(model)
        return cls(
            plan=plan,
            started=started,
            server=server,
            command=server or program.inspect(model),
            fingerprint=resolve.fingerprint(model, resolve.server_of(model)),
            is_among_processes=process is not None,
            lost_variables=lost,
        )

    def is_in_sight(self) -> bool:
        """Whether the running server's own arguments and variables are known."""
        if self.is_among_processes:
            return True
        return program.binary(self.command.program or "", self.command.env) is not None

    @cached_property
    def hidden(self) -> Hidden:
        """The server where it is not in sight. Finding it may ask a container engine."""
        port = httpx.URL(self.started.url).port
        return Hidden.find(self.plan.model, self.plan.container, port, self.started.setup.slot_dir)

    @cached_property
    def libraries(self) -> list[Path]:
        """The libraries of llama.cpp that the server has loaded."""
        pids = [self.started.pid]
        if not self.command.shows_everything:
            pids += [process.pid for process in family_of(self.started.pid)]
        return processes.libraries(pids)

    def circumstances(self) -> object | None:
        """All that the server's answers depend on: its program, flags, variables and files.

        None if any of that is out of sight, or a file has changed since the start was planned.
        """
        plan = self.plan
        server = self.server
        if not (server and server.options and (server.shows_everything or self.is_among_processes)):
            return None
        server = hub.with_files(server)
        if not server.value(flags.MODEL):
            return None
        files = wrapped.stamps_of([*identity.named_files(plan.model, server), *self.libraries])
        if (
            wrapped.changed_after(files, plan.made_at)
            or server.config_texts != plan.command.config_texts
        ):
            return None
        # The port, the key and the size of the RAM cache differ from start to start.
        words = [group for group in flags.groups(server.words) if group[0] not in flags.PORT.names]
        variables = {name: text for name, text in server.env.items() if name != flags.PORT.variable}
        added = (plan.variables.keys() - self.lost_variables, plan.pipes_key, plan.is_ram_cache_off)
        setup = self.started.setup
        return words, variables, server.config_texts, files, added, setup.snapshots, setup.slot_dir

    def keys(self) -> Keys:
        """The keys that the server may ask for. Raises EngineError."""
        if self.plan.pipes_key and not self.is_among_processes:
            return Keys(added=self.plan.added_key)  # a key in its variables is dropped too
        if cause := checks.bad_key_file(self.command):
            raise EngineError(cause)
        keys = Keys(
            added=self.plan.added_key,
            own=self.command.api_key(),
            has_own=port_key.has_own_key(self.command),
        )
        if self.is_in_sight():
            return keys
        if self.plan.launch.health_path and scripts.starts_container(self.plan.model):
            return self._keys_in_container(keys)
        return replace(keys, has_own=keys.has_own or port_key.is_key_in_arguments(self.started.pid))

    def _keys_in_container(self, expected: Keys) -> Keys:
        """Raises EngineError if the key that swapper has added has replaced the image's own."""
        added = expected.added
        if added and self.plan.pulls_image:
            pulled = in_container.variables_of_image(self.plan.model)
            if pulled and pulled.get(port_key.VARIABLE):
                cause = "the image that it has pulled has an API key of its own"
                raise EngineError(f"{cause}. Try again.")
        inside = self.hidden.server()
        if inside is None:
            return expected
        variables = {name: value for name, value in inside.env.items() if value != added}
        inside = replace(inside, env=variables)
        own = expected.own if inside.value(flags.API_KEY_FILE) else inside.api_key()
        return Keys(added, own, port_key.has_own_key(inside))


def _added_variables(plan: Plan) -> dict[str, str]:
    """The variables that swapper gave the command, and what earlier starts have shown of them.

    A start without snapshots can't tell whether the slot folder's would get through.
    """
    if plan.command.env.get(flags.SLOT_SAVE_VARIABLE) == "":
        return {flags.SLOT_SAVE_VARIABLE: "", **plan.variables}
    return plan.variables
