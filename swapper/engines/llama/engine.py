"""What a command that may be llama-server's tells before it runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from swapper.config.types import Model
from swapper.engines import failures
from swapper.engines.base import About, Engine, Kind, Size, Start
from swapper.engines.capabilities import Ability
from swapper.engines.launch import Setup
from swapper.engines.llama import flags
from swapper.engines.llama.about import abilities_in_files, about
from swapper.engines.llama.command import (
    checks,
    identity,
    in_container,
    other_servers,
    output,
    program,
    resolve,
    saving,
)
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.memory import memory_use, offload
from swapper.engines.llama.memory.what_fits import LlamaEstimator
from swapper.engines.llama.start import LlamaStart
from swapper.engines.origin import Parts
from swapper.system.devices import Device


class LlamaEngine(Engine):
    polled_paths = ("/metrics", "/slots", "/props", "/models/sse")
    slot_route = "slots"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._command = Flags.of(model)
        self.runs_here = self._command.runs_llama_here
        self.can_resize = self._command.program is not None

    @classmethod
    def may_run(cls, model: Model) -> bool:
        """A script or an image may hide a llama-server, unless its model can be parked."""
        server = other_servers.server_in(model.cmd)
        return server == "llama-server" or (server == "unknown" and not model.park)

    def is_named(self) -> bool:
        return flags.mentions_llama(self.model)

    def size(self) -> Size:
        command = self._command
        context_in_all = command.number(flags.CONTEXT) or 0
        share = context_in_all if command.shares_pool else context_in_all // command.slots
        limits = (share, command.number(flags.CONTEXT_PER_SLOT) or 0)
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
        reason = saving.why_not(self.model)
        if reason or not (with_doubts and self.model.cmd):
            return reason
        return saving.doubt(self.model, resolve.best_guess(self.model))

    def gpu_shares(self, devices: Sequence[Device]) -> dict[str, float]:
        return offload.shares(self._command, devices)

    def explain(self, text: str) -> str:
        """A command that hides its server gets llama-server's advice only for its own output."""
        if self.is_named() or not output.is_from_python(text):
            return failures.explain(text, output.FAILURES)
        return super().explain(text)

    def how_to_install(self) -> str:
        return program.how_to_install(self.model.cmd[0]) or super().how_to_install()

    def fingerprint(self) -> str:
        return resolve.fingerprint(self.model, resolve.server_of(self.model))

    def earlier_fingerprint(self) -> str:
        return identity.launch_identity(self.model)

    def cache_parts(self) -> Parts | None:
        server = resolve.server_of(self.model)
        return resolve.cache_parts(self.model, server) if server else None

    def completed(self, size: Size) -> Size:
        """A text to embed or rank can use a new context only with a batch to match."""
        size = replace(size, batch=None)
        if self._command.generates or size.context is None:
            return size
        estimator = LlamaEngine(self.resized(size)).estimator(())
        return replace(size, batch=estimator.batch_for_texts() if estimator else size.context)

    def weights(self) -> list[Path]:
        files = resolve.input_files(resolve.best_guess(self.model))
        return [p for p in files if p.suffix == ".gguf" or p.name.startswith("sha256-")]  # Ollama's

    def about(self) -> About:
        return about(self.model)

    def abilities(self) -> frozenset[Ability] | None:
        return abilities_in_files(self.model)

    def estimator(self, devices: Sequence[Device]) -> LlamaEstimator | None:
        command = resolve.best_guess(self.model)
        is_ours = command.runs_llama_here or in_container.run_of(self.model)
        files = memory_use.read_files(command) if is_ours else None
        return LlamaEstimator(files, command, devices) if files else None

    def warnings(self, *, snapshots: bool) -> Iterable[str]:
        return checks.warnings(self.model, snapshots=snapshots)

    def obstacle(self) -> str | None:
        return super().obstacle() or checks.obstacle(self.model)

    def plan(self, setup: Setup) -> Start:
        return LlamaStart(self, setup)
