"""What is known of the llama-server that one start has brought up. Everything here blocks."""

from dataclasses import dataclass, replace
from functools import cached_property

import httpx

from swapper.engines import scripts
from swapper.engines.access import Keys
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.llama import flags
from swapper.engines.llama.command import in_container, port_key, program, resolve, wrapped
from swapper.engines.llama.command.launching import Plan
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.server.hidden import Hidden


@dataclass(frozen=True)
class Sighting:
    plan: Plan
    started: ReadyProcess
    server: Flags | None  # None where a wrapper hides it
    command: Flags  # the server's flags, or else the command's as it is written
    fingerprint: str  # of the command and its files, with what has been seen
    is_among_processes: bool = False  # it was found among those of a command that hides it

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
        if process:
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

    def keys(self) -> Keys:
        """The keys that the server may ask for. Raises EngineError."""
        if self.plan.pipes_key and not self.is_among_processes:
            return Keys(added=self.plan.added_key)  # a key in its variables is dropped too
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
