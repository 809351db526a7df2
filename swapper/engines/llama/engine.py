"""llama-server behind the engine interface."""

# ruff: noqa: SLF001

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import failures, scripts
from swapper.engines.access import Access, Keys, try_port
from swapper.engines.base import About, Engine, Kind, Provenance, Server, Size, Start
from swapper.engines.capabilities import Ability, Capabilities, EngineError
from swapper.engines.estimator import Estimator
from swapper.engines.launch import ReadyProcess, Setup
from swapper.engines.llama import (
    earlier_commands,
    flags,
    hub,
    identity,
    in_container,
    memory_use,
    obstacles,
    offload,
    other_servers,
    output,
    port_key,
    processes,
    program,
    resolve,
    saving,
    wrapped,
)
from swapper.engines.llama.about import abilities_in_files, about
from swapper.engines.llama.client import LlamaClient
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.hidden import Hidden
from swapper.engines.llama.launching import plan_start
from swapper.engines.llama.probe import SnapshotProbe, continues_replies, probe, server_parts
from swapper.engines.llama.server import LlamaServer
from swapper.engines.llama.warnings import command_warnings
from swapper.engines.llama.what_fits import LlamaEstimator
from swapper.engines.origin import IMAGE, Origin, Parts
from swapper.system.devices import Device
from swapper.system.hashing import digest
from swapper.system.ports import is_held_by_stranger
from swapper.system.process import family_of
from swapper.system.storage import stamps


class LlamaEngine(Engine):
    polled_paths = ("/metrics", "/slots", "/props", "/models/sse")
    slot_route = "slots"

    def __init__(self, model: Model) -> None:
        self.model, self._command = model, Flags.of(model)
        self.runs_here, self.can_resize = self._command.runs_llama_here, bool(self._command.program)

    @classmethod
    def may_run(cls, model: Model) -> bool:
        """A script or an image may hide a llama-server, unless its model can be parked."""
        server = other_servers.server_in(model.cmd)
        return server == "llama-server" or (server == "unknown" and not model.park)

    def is_named(self) -> bool:
        return flags.mentions_llama(self.model)

    def size(self) -> Size:
        command = self._command
        whole, cap = command.number(flags.CONTEXT) or 0, command.number(flags.CONTEXT_PER_SLOT) or 0
        limits = (whole // (1 if command.shares_pool else command.slots), cap)
        context = min((limit for limit in limits if limit > 0), default=None)
        return Size(command.slots, context or super().size().context)

    def kind(self) -> Kind | None:
        if not self.is_named():
            return None
        if self._command.generates:
            return "chat"
        return "reranker" if self._command.has(flags.RERANKING) else "embedding"

    def resized(self, size: Size) -> Model:
        return replace(self.model, cmd=(*self.model.cmd, *flags.size_words(size)))

    def why_no_snapshots(self, *, with_doubts: bool = False) -> str | None:
        if (reason := saving.why_not(self.model)) or not (with_doubts and self.model.cmd):
            return reason
        return saving.doubt(self.model, resolve.best_guess(self.model))

    def gpu_shares(self, devices: Sequence[Device]) -> dict[str, float]:
        return offload.shares(self._command, devices)

    def explain(self, text: str) -> str:
        return failures.explain(text, output.FAILURES)

    def how_to_install(self) -> str:
        return program.how_to_install(self.model.cmd[0]) or super().how_to_install()

    def fingerprint(self) -> str:
        return resolve.fingerprint(self.model, resolve.server_of(self.model))

    def earlier_fingerprint(self) -> str:
        return identity.launch_identity(self.model)

    def cache_parts(self) -> Parts | None:
        server = resolve.server_of(self.model)
        return resolve.cache_parts(self.model, server) if server else None

    def weights(self) -> list[Path]:
        files = resolve.input_files(resolve.best_guess(self.model))
        return [p for p in files if p.suffix == ".gguf" or p.name.startswith("sha256-")]  # Ollama's

    def about(self) -> About:
        return about(self.model)

    def abilities(self) -> frozenset[Ability] | None:
        return abilities_in_files(self.model)

    def estimator(self, devices: Sequence[Device]) -> Estimator | None:
        command = resolve.best_guess(self.model)
        is_ours = command.runs_llama_here or in_container.run_of(self.model)
        files = memory_use.read_files(command) if is_ours else None
        return LlamaEstimator(files, command, devices) if files else None

    def warnings(self, *, snapshots: bool) -> Iterable[str]:
        return command_warnings(self.model, snapshots)

    def obstacle(self) -> str | None:
        return super().obstacle() or obstacles.find(self.model)

    def plan(self, setup: Setup) -> Start:
        return LlamaStart(self, setup)


class LlamaStart(Start):
    def __init__(self, engine: LlamaEngine, setup: Setup) -> None:
        self._engine = engine
        self.model = model = engine.model
        written = program.inspect(model)
        self._planned_at = time.time_ns()  # to compare with files' times
        self._server = resolve.server_of(model, written)
        self._command = self._server or written
        self._inputs = wrapped.stamps_of(identity.named_files(model, written))
        self._planned = plan_start(model, written, self._command, setup)
        self._has_bound = False
        self._has_seen_server = False  # among the processes of a command that hides it
        self._found: Hidden | None = None
        fingerprint = resolve.fingerprint(model, self._server)
        super().__init__(replace(self._planned.launch, fingerprint=fingerprint), setup)

    def without_requests(self, lines: str) -> str:
        return output.without_requests(lines)

    def hear(self, lines: str) -> bool:
        self._has_bound |= output.LOADED in lines
        return output.LOADED in lines or super().hear(lines)

    def downloads(self, pid: int) -> dict[Path, int]:
        paths = {*hub.unfinished_files(self._command)}
        if not self._command.shows_everything:
            paths |= {path for path in processes.open_files(pid) if path.suffix == hub.UNFINISHED}
        real = [*{path.resolve() for path in paths}]
        return {path: stamp[0] for path, stamp in zip(real, stamps(real), strict=True) if stamp}

    async def connect(self, started: ReadyProcess) -> Server:
        setup = started.setup
        launch = started.launch
        if not launch.health_path:  # it may not even be listening yet
            client = LlamaClient(started, {})
            return self._server_for(client, Access(), None)

        fingerprint = launch.fingerprint
        if not self._command.shows_everything:
            fingerprint = await run_sync(self._look_behind_wrapper, started)
        # Looking the port up means reading the kernel's whole table of sockets.
        port = launch.own_port if self._engine.runs_here and not self._has_bound else None
        if port and await run_sync(is_held_by_stranger, started.pid, port):
            raise EngineError(f"another program took its port {port}. Try again.")

        command = self._command
        access = await self.try_port(started)
        client = LlamaClient(started, access.auth)
        found = await probe(client, command, ram_cache_off=self._planned.is_ram_cache_off)
        found = found and replace(found, fingerprint=fingerprint)
        if found and found.pool:
            can = await continues_replies(client, command, found, setup.earlier)
            found = replace(found, continues_replies=can)
        if found and setup.snapshots and setup.slot_dir:
            trial = SnapshotProbe(client, command, setup.slot_dir, setup.earlier, self.model)
            found = await trial.run(found)
        return self._server_for(client, access, found)

    def _server_for(
        self, client: LlamaClient, access: Access, found: Capabilities | None
    ) -> Server:
        if found or self._engine.runs_here:
            server = LlamaServer(client, access, self._command, found, self.model)
            if found:
                server.provenance = LlamaProvenance(
                    self._engine, self.launch, found, self, client.started
                )
            return server
        return Server(client.started.url, client.started.machine, access)

    def _look_behind_wrapper(self, started: ReadyProcess) -> str:
        """Find the server among the command's processes. Returns the fingerprint with that."""
        model = self.model
        if process := wrapped.find(started.pid, httpx.URL(started.url).port):
            # A start without snapshots can't tell whether their variable would get through.
            is_dropped = self._command.env.get(flags.SLOT_SAVE_VARIABLE) == ""
            known = {flags.SLOT_SAVE_VARIABLE: ""} if is_dropped else {}
            process = process.without(known | self._planned.variables)
            wrapped.remember(model, process, self._inputs)
            self._server = program.described(process.flags())
            self._has_seen_server = True
        else:
            wrapped.forget(model)
            self._server = resolve.server_of(model)
        self._command = self._server or program.inspect(model)
        return self._engine.fingerprint()

    def _is_in_sight(self) -> bool:
        """Whether the running server's own arguments and variables are known. It blocks."""
        server = self._command
        return self._has_seen_server or bool(program.binary(server.program or "", server.env))

    def _hidden(self, started: ReadyProcess) -> Hidden:
        """The running server, where it is not among the command's processes. It blocks."""
        if self._found is None:
            port = httpx.URL(started.url).port
            self._found = Hidden.find(
                self.model, self._planned.container, port, self.setup.slot_dir
            )
        return self._found

    async def try_port(self, started: ReadyProcess) -> Access:
        return await try_port(started.machine, started.url, await run_sync(self._keys, started))

    def _keys(self, started: ReadyProcess) -> Keys:
        """Raises EngineError if the key that swapper has added has replaced the image's own."""
        added = self._planned.variables.get(port_key.VARIABLE)
        server = self._command
        if self._is_in_sight():
            return Keys(added, server.api_key(), port_key.has_own_key(server))
        if not started.launch.health_path or not scripts.starts_container(self.model):
            has_own = port_key.has_own_key(server) or port_key.is_key_in_arguments(started.pid)
            return Keys(added, server.api_key(), has_own)
        pulled = in_container.variables_of_image(self.model) if self._planned.pulls_image else None
        if added and pulled and pulled.get(port_key.VARIABLE):
            raise EngineError("the image that it has pulled has an API key of its own. Try again.")
        if inside := self._hidden(started).server():
            variables = {name: value for name, value in inside.env.items() if value != added}
            inside = replace(inside, env=variables)
            own = server.api_key() if inside.value(flags.API_KEY_FILE) else inside.api_key()
            return Keys(added, own, port_key.has_own_key(inside))
        return Keys(added, server.api_key(), port_key.has_own_key(server))


@dataclass(frozen=True)
class LlamaProvenance(Provenance):
    start: LlamaStart
    started: ReadyProcess
    hidden_parts: Parts = field(default_factory=dict)  # `origin` finds them

    def changed_file(self) -> str:
        if self.start._server and not self.start._server.shows_everything:
            now = wrapped.stamps_of(resolve.input_files(self.start._server))
            names = [
                name for name, stamp in now.items() if stamp and stamp[2] > self.start._planned_at
            ]
            return next(iter(names), "")
        changed = next(iter(wrapped.changed_files(self.start._inputs)), "")
        return changed or (super().changed_file() if self.start._server else "")

    def origin(self) -> Origin:
        server, started = self.start._command, self.started
        parts = server_parts(self.capabilities, server)
        if server.options is not None:
            family = [] if server.shows_everything else family_of(started.pid)
            libraries = processes.libraries([started.pid, *(process.pid for process in family)])
            parts["llama.cpp"] = digest(parts["llama.cpp"], stamps(libraries))
        if not self.start._is_in_sight():
            hidden = self.start._hidden(started)
            hidden_parts = hidden.parts(self.capabilities.props.get("model_path", ""))
            parts |= hidden_parts
            self.hidden_parts.update(hidden_parts)
            if hidden.process and hidden.process.has_slots_mounted:
                parts |= resolve.parts_in_container(hidden.process)
            if hidden.container:
                parts[IMAGE] = digest(hidden.container.image)
        return Origin(
            self.engine.model.id, resolve.cache_parts(self.engine.model, self.start._server), parts
        )

    def portable_identity(self) -> str:
        server, model = self.start._server, self.engine.model
        if server and not server.shows_everything:
            model = resolve.as_direct(server)
        files = identity.portable_identity(model, self.capabilities.props.get("model_path", ""))
        hidden = [self.hidden_parts] if self.hidden_parts else []
        return digest(files, self.capabilities.identity, *hidden)

    def earlier_identities(self, keys: Container[str], *, portable: bool) -> Iterator[str]:
        return earlier_commands.identities(
            self.engine.model, self.capabilities, keys, portable=portable
        )
