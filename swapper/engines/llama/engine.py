"""llama-server behind the engine interface."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.config.macros import SLOT_DIR
from swapper.config.types import Model
from swapper.engines import failures
from swapper.engines.base import Engine, Server, Size
from swapper.engines.capabilities import Capabilities, EngineError
from swapper.engines.estimator import Estimator
from swapper.engines.launch import Launch, ReadyProcess, Setup, fill_in, uses_slot_dir
from swapper.engines.llama import flags, identity, memory_use, offload, output, program, ram_cache
from swapper.engines.llama.client import LlamaClient
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.probe import SnapshotProbe, probe
from swapper.engines.llama.server import LlamaServer
from swapper.engines.llama.warnings import command_warnings
from swapper.engines.llama.what_fits import LlamaEstimator
from swapper.system.devices import Device
from swapper.system.hashing import digest
from swapper.system.ports import is_held_by_stranger

DEFAULT_PORTS = (8080, 9931)  # of older and newer builds


class LlamaEngine(Engine):
    polled_paths = ("/metrics", "/slots", "/props")
    slot_route = "slots"

    def __init__(self, model: Model) -> None:
        self.model, self._command = model, Flags.of(model)
        self.runs_here, self.can_resize = self._command.runs_llama_here, bool(self._command.program)
        self._key: str | None = None
        self._is_ram_cache_off = self._has_bound = False

    def is_named(self) -> bool:
        return flags.mentions_llama(self.model)

    def size(self) -> Size:
        command = self._command
        whole, cap = command.number(flags.CONTEXT) or 0, command.number(flags.CONTEXT_PER_SLOT) or 0
        limits = (whole // (1 if command.shares_pool else command.slots), cap)
        return Size(command.slots, min((limit for limit in limits if limit > 0), default=None))

    def resized(self, size: Size) -> Model:
        return replace(self.model, cmd=(*self.model.cmd, *flags.size_words(size)))

    def why_no_snapshots(self, *, with_doubts: bool = False) -> str | None:
        if not self._command.generates:
            return "an embedding or reranking model has no conversations"
        if self._command.program is None and not uses_slot_dir(self.model):
            fix = f"if it wraps one, pass that --slot-save-path {SLOT_DIR}"
            return f"the command doesn't run llama-server directly; {fix}"
        if with_doubts and self._command.value(flags.PROJECTOR):
            return "with --mmproj, older builds refuse them; its first load will tell"
        return None

    def gpu_shares(self, devices: Sequence[Device]) -> dict[str, float]:
        return offload.shares(self._command, devices)

    def explain(self, text: str) -> str:
        return failures.explain(text, output.FAILURES)

    def how_to_install(self) -> str:
        return program.how_to_install(self.model.cmd[0]) or super().how_to_install()

    def fingerprint(self) -> str:
        return identity.launch_identity(self.model)

    def cache_identity(self, capabilities: Capabilities, *, portable: bool) -> str:
        identify = identity.portable_identity if portable else identity.local_identity
        files = identify(self.model, capabilities.props.get("model_path", ""))
        return digest(files, capabilities.identity)

    def weights(self) -> list[Path]:
        return [p for p in identity.named_files(self.model, self._command) if p.suffix == ".gguf"]

    def estimator(self, devices: Sequence[Device]) -> Estimator | None:
        command = program.inspect(self.model)
        files = memory_use.read_files(command) if command.runs_llama_here else None
        return LlamaEstimator(files, command, devices) if files else None

    def warnings(self, *, snapshots: bool) -> Iterable[str]:
        return command_warnings(self.model, snapshots)

    def plan(self, setup: Setup) -> Launch:
        """Settings go by variables where they can, as older builds die of flags that they lack."""
        command = self._command = program.inspect(self.model)
        self._key = command.api_key()
        launch = fill_in(self.model, setup, DEFAULT_PORTS if command.program else ())
        argv, env = list(launch.command.argv), dict(launch.command.env)
        # Without snapshots the server's own caching reuses more, so a doubtful one keeps that.
        can_save = setup.snapshots and (setup.has_saved or not command.may_have_projector)
        if can_save:  # by default each request empties them, which leaves little to save
            env.setdefault(flags.CACHE_IDLE_SLOTS.variable, "0")
        is_unwanted = setup.is_shared or (can_save and setup.can_write)
        size = 0 if is_unwanted else ram_cache.size_within(command, setup.spare_ram)
        self._is_ram_cache_off = size == 0
        if size is not None:
            env[flags.CACHE_RAM.variable] = str(size)
            if self.is_named():  # what the command sets would beat the variable
                argv = ram_cache.with_size(argv, size)
        if setup.snapshots and command.program:
            argv += [flags.SLOT_SAVE_PATH.names[0], str(setup.slot_dir)]  # the last one given wins
        run = replace(launch.command, argv=argv, env=env)
        return replace(launch, command=run, fingerprint=self.fingerprint())

    def hear(self, lines: str) -> bool:
        self._has_bound |= output.LOADED in lines
        return output.LOADED in lines or super().hear(lines)

    async def connect(self, started: ReadyProcess) -> Server:
        command, setup, launch = self._command, started.setup, started.launch
        auth = {"authorization": f"Bearer {self._key}"} if self._key else {}
        client, found = LlamaClient(started, auth), None
        if launch.health_path:  # else it may not even be listening yet
            # Looking the port up means reading the kernel's whole table of sockets.
            port = launch.own_port if self.runs_here and not self._has_bound else None
            if port and await run_sync(is_held_by_stranger, started.pid, port):
                raise EngineError(f"another program took its port {port}. Try again.")
            found = await probe(client, command, ram_cache_off=self._is_ram_cache_off)
        found = found and replace(found, fingerprint=launch.fingerprint)
        if found and setup.snapshots and setup.slot_dir:
            found = await SnapshotProbe(client, command, setup.slot_dir, setup.earlier).run(found)
        is_llama = found or self.runs_here
        return LlamaServer(client, command, found) if is_llama else Server(started.url, auth)
