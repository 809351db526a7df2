"""One start of a command that may be llama-server's, from its plan until its server answers."""

from dataclasses import replace
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.engines import failures
from swapper.engines.access import Access, Keys, bearer, try_port
from swapper.engines.base import Engine, Server, Start
from swapper.engines.capabilities import Capabilities, EngineError
from swapper.engines.launch import ReadyProcess, Setup
from swapper.engines.llama import old_builds
from swapper.engines.llama.command import from_ollama, hub, output, processes
from swapper.engines.llama.command.launching import plan_start
from swapper.engines.llama.provenance import LlamaProvenance
from swapper.engines.llama.server.client import LlamaClient
from swapper.engines.llama.server.probe import SnapshotProbe, continues_replies, probe
from swapper.engines.llama.server.running import LlamaServer
from swapper.engines.llama.server.sighting import Sighting
from swapper.system.ports import is_held_by_stranger
from swapper.system.storage import stamps

_IS_CLOSED = "the added key closes the port"


class LlamaStart(Start):
    def __init__(self, engine: Engine, setup: Setup) -> None:
        """Plan the start, which blocks."""
        self._engine = engine
        self._plan = plan_start(engine.model, setup)
        self._has_bound = False  # its output has shown that the port is its own
        self._address: str | None = None  # where it has said that it listens, once loaded
        self._is_announcement_due = setup.answers.announces_load
        setup.answers.announces_load = False  # until this server has done so too
        super().__init__(self._plan.launch, setup)

    def without_requests(self, lines: str) -> str:
        return output.without_requests(lines)

    def hear(self, lines: str) -> bool:
        self._has_bound |= output.LOADED in lines
        listening = output.LISTENING.search(lines)
        if self._has_bound and listening:
            self._address = listening[1]
            self.setup.answers.announces_load = True
        may_be_last_line = output.LOADED in lines and not self._is_announcement_due
        return may_be_last_line or super().hear(lines)

    def will_announce_load(self) -> bool:
        return self._is_announcement_due and self._address is None

    def announced_url(self) -> str | None:
        """Only of a server on this machine, whose command has passed its health check before."""
        is_known = self._engine.runs_here and self.setup.earlier is not None
        return self._address if is_known and self.launch.health_path == "/health" else None

    def diagnose(self, text: str, exit_code: int | None) -> failures.Cause | None:
        if output.PORT_TAKEN in text:
            return failures.PortTaken()
        has_translation = from_ollama.uses_translation(self._plan.command)
        if has_translation and output.TEMPLATE_REFUSED.search(text):
            return failures.TranslationRefused(
                "To use another, put --chat-template-file in its args"
            )
        cause = super().diagnose(text, exit_code)
        if cause is None and old_builds.may_have_run_out(self._plan.command, text, exit_code):
            return failures.Killed()
        return cause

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
        answers = self.setup.answers
        keys, circumstances = await run_sync(lambda: (sighting.keys(), sighting.circumstances()))
        answers.begin(circumstances)
        access = await self._find_access(started, keys)
        client = LlamaClient(started, access.auth)
        client.chat.answers = answers
        found = await self._probe(sighting, client)
        if found is None or found.no_snapshots_reason:  # which the next start may see mended
            answers.forget()
        return self._server(sighting, client, access, found)

    async def _find_access(self, started: ReadyProcess, keys: Keys) -> Access:
        """Test the port, unless swapper's key has closed that of the same server before."""
        closed = Access(bearer(keys.added), keys.has_own, is_open=False)
        if keys.added and self.setup.answers.get(_IS_CLOSED):
            return closed
        access = await try_port(started.machine, started.url, keys)
        self.setup.answers.note(_IS_CLOSED, access == closed)
        return access

    async def try_port(self, started: ReadyProcess) -> Access:
        sighting = await self._sight(started)
        return await try_port(started.machine, started.url, await run_sync(sighting.keys))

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
        found = await probe(
            client, command, setup.answers, ram_cache_off=self._plan.is_ram_cache_off
        )
        if found is None:
            return None
        found = replace(found, fingerprint=sighting.fingerprint)
        if found.pool:
            can_continue = await continues_replies(client, command, found, setup.earlier)
            found = replace(found, continues_replies=can_continue)
        if setup.snapshots and setup.slot_dir:
            trial = SnapshotProbe(
                server=client,
                command=command,
                folder=setup.slot_dir,
                earlier=setup.earlier,
                model=self._plan.model,
                answers=setup.answers,
                is_awaited=setup.is_awaited,
            )
            found = await trial.run(found)
        return found

    def _server(
        self, sighting: Sighting, client: LlamaClient, access: Access, found: Capabilities | None
    ) -> Server:
        if found is None and not self._engine.runs_here:
            return Server(client.started.url, client.started.machine, access)
        provenance = LlamaProvenance(self._engine, self.launch, found, sighting) if found else None
        return LlamaServer(sighting, client, access, found, provenance)
