"""One start of a command that may be llama-server's, from its plan until its server answers."""

from dataclasses import replace
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.engines import failures
from swapper.engines.access import Access, try_port
from swapper.engines.base import Engine, Server, Start
from swapper.engines.capabilities import Capabilities, EngineError
from swapper.engines.launch import ReadyProcess, Setup
from swapper.engines.llama.command import hub, output, processes
from swapper.engines.llama.command.launching import plan_start
from swapper.engines.llama.provenance import LlamaProvenance
from swapper.engines.llama.server.client import LlamaClient
from swapper.engines.llama.server.probe import SnapshotProbe, continues_replies, probe
from swapper.engines.llama.server.running import LlamaServer
from swapper.engines.llama.server.sighting import Sighting
from swapper.system.ports import is_held_by_stranger
from swapper.system.storage import stamps


class LlamaStart(Start):
    def __init__(self, engine: Engine, setup: Setup) -> None:
        """Plan the start, which blocks."""
        self._engine = engine
        self._plan = plan_start(engine.model, setup)
        self._has_bound = False  # its output has shown that the port is its own
        super().__init__(self._plan.launch, setup)

    def without_requests(self, lines: str) -> str:
        return output.without_requests(lines)

    def hear(self, lines: str) -> bool:
        if output.LOADED in lines:
            self._has_bound = True
            return True
        return super().hear(lines)

    def diagnose(self, text: str, exit_code: int | None) -> failures.Cause | None:
        if output.PORT_TAKEN in text:
            return failures.PortTaken()
        return super().diagnose(text, exit_code)

    def downloads(self, pid: int) -> dict[Path, int]:
        paths = {*hub.unfinished_files(self._plan.command)}
        if not self._plan.command.shows_everything:
            paths |= {path for path in processes.open_files(pid) if path.suffix == hub.UNFINISHED}
        real = [*{path.resolve() for path in paths}]
        return {path: stamp[0] for path, stamp in zip(real, stamps(real), strict=True) if stamp}

    async def connect(self, started: ReadyProcess) -> Server:
        sighting = await self._sight(started)
        if not self.launch.health_path:  # it may not even be listening yet
            return self._server(sighting, LlamaClient(started, {}), Access(), None)
        await self._check_owner_of_port(started)
        access = await _try_port(sighting)
        client = LlamaClient(started, access.auth)
        found = await self._probe(sighting, client)
        return self._server(sighting, client, access, found)

    async def try_port(self, started: ReadyProcess) -> Access:
        return await _try_port(await self._sight(started))

    async def _sight(self, started: ReadyProcess) -> Sighting:
        """Look at the server, unless the command shows all or no health check says that it runs."""
        if self._plan.command.shows_everything or not self.launch.health_path:
            return Sighting.as_planned(self._plan, started)
        return await run_sync(Sighting.behind_wrapper, self._plan, started)

    async def _check_owner_of_port(self, started: ReadyProcess) -> None:
        """Raise EngineError if another program has answered in the server's place."""
        if self._has_bound or not self._engine.runs_here:
            return  # looking the port up means reading the kernel's whole table of sockets
        port = self.launch.own_port
        if port and await run_sync(is_held_by_stranger, started.pid, port):
            raise EngineError(f"another program took its port {port}. Try again.")

    async def _probe(self, sighting: Sighting, client: LlamaClient) -> Capabilities | None:
        """What the server can do. None if it is not llama-server."""
        command = sighting.command
        setup = self.setup
        found = await probe(client, command, ram_cache_off=self._plan.is_ram_cache_off)
        if found is None:
            return None
        found = replace(found, fingerprint=sighting.fingerprint)
        if found.pool:
            can_continue = await continues_replies(client, command, found, setup.earlier)
            found = replace(found, continues_replies=can_continue)
        if setup.snapshots and setup.slot_dir:
            trial = SnapshotProbe(client, command, setup.slot_dir, setup.earlier, self._plan.model)
            found = await trial.run(found)
        return found

    def _server(
        self, sighting: Sighting, client: LlamaClient, access: Access, found: Capabilities | None
    ) -> Server:
        if found is None and not self._engine.runs_here:
            return Server(client.started.url, client.started.machine, access)
        provenance = LlamaProvenance(self._engine, self.launch, found, sighting) if found else None
        return LlamaServer(sighting, client, access, found, provenance)


async def _try_port(sighting: Sighting) -> Access:
    keys = await run_sync(sighting.keys)
    return await try_port(sighting.started.machine, sighting.started.url, keys)
