"""The models of a folder, as config entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from swapper.config.macros import PORT
from swapper.config.types import Config, Model
from swapper.engines.llama.estimate import Files
from swapper.engines.llama.fitting import Fitting
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.program import installed_server
from swapper.models import naming
from swapper.models.scan import Found, scan
from swapper.system.devices import Device

LONGEST_CONTEXT = 32768  # enough for agents, and short enough to leave room for other models
SHORTEST_CONTEXT = 512
FALLBACK_CONTEXT = 4096  # when the weights alone overflow the GPU, and --fit will spill some
LONGEST_EMBEDDING = 2048  # an input must fit one batch, whose buffers grow with its square
RANK_POOLING = 4


@dataclass(frozen=True)
class Entry:
    model: Model
    remark: str


class Catalog:
    def __init__(
        self, folder: Path, devices: Sequence[Device], capacity: Mapping[str, int]
    ) -> None:
        """`capacity` leaves out what other programs hold, so the result is the same every time."""
        self.folder, self._devices, self._capacity = folder.absolute(), devices, capacity
        self._names: dict[Path, str] = {}
        self._known: dict[tuple[object, ...], Entry] = {}

    def read(self, *, snapshots: bool = True) -> tuple[list[Entry], list[str]]:
        """The entries, and notes on the files that were skipped. It blocks."""
        found = scan(self.folder)
        # The oldest file gets the shortest name, so that a new one takes no name away.
        paths = sorted((model.path for model in found.models), key=_age)
        self._names = naming.name_models(paths, self._names)
        aliases = naming.short_aliases(list(self._names.values()))
        entries, unpaired = [], {projector.path for projector in found.projectors}
        for model in found.models:
            name = self._names[model.path]
            projector = naming.projector_for(model, found.models, found.projectors)
            unpaired.discard(projector.path if projector else model.path)
            # A projector costs llama-server its snapshots, so text-only use gets an entry without.
            entries.append(
                self._entry(name, aliases[name], model, None if snapshots else projector)
            )
            if projector and snapshots:
                short = tuple(f"{alias}:vision" for alias in aliases[name])
                entries.append(self._entry(f"{name}:vision", short, model, projector))
        notes = [
            f"Skipped {path.relative_to(self.folder)}: it is not clear which model this projector "
            "belongs to. Put the two in a folder of their own."
            for path in sorted(unpaired)
        ]
        return entries, found.notes + notes

    def _entry(
        self, name: str, aliases: tuple[str, ...], found: Found, projector: Found | None
    ) -> Entry:
        header = found.header
        key = name, aliases, found.path, projector and projector.path, sum(header.tensors.values())
        if key in self._known:
            return self._known[key]
        cmd = [*installed_server(), "--port", PORT, "-m", str(found.path)]
        cmd += ["--mmproj", str(projector.path)] if projector else []
        trained = header.number("context_length", FALLBACK_CONTEXT)
        pooling = header.number("pooling_type")
        if pooling == RANK_POOLING or "cls.output.weight" in header.tensors:
            kind, role = "a reranker", ["--reranking"]
        elif pooling or header.get("attention.causal") is False:
            kind, role = "an embedding model", ["--embeddings"]
        else:
            kind, role = "with vision, so without snapshots" if projector else "", []
        if role:
            context = str(min(trained, LONGEST_EMBEDDING))
            cmd += [*role, "-c", context, "-b", context, "-ub", context]
        else:
            files = Files(header, projector=projector.header if projector else None)
            cmd += ["-c", str(self._context(files, Model(cmd=tuple(cmd)), trained))]
        remark = f"{header.architecture}, trained on a context of {trained}"
        model = Model(id=name, cmd=tuple(cmd), aliases=aliases)
        self._known[key] = Entry(model, f"{remark}; {kind}" if kind else remark)
        return self._known[key]

    def _context(self, files: Files, model: Model, trained: int) -> int:
        fitting = Fitting(files, Flags.of(model), self._devices)
        longest = min(trained, LONGEST_CONTEXT)
        context = fitting.largest_context(self._capacity, longest)
        if context < min(SHORTEST_CONTEXT, longest // 2):
            return min(trained, FALLBACK_CONTEXT)
        # A power of two, which also leaves a margin for the estimate's error.
        return longest if context > longest - 256 else 1 << context.bit_length() - 1


def _age(path: Path) -> int:
    try:
        return path.lstat().st_ctime_ns
    except OSError:
        return 0


def with_entries(draft: Config, entries: Sequence[Entry]) -> Config:
    """The config's own models and aliases win. One with no `cmd` holds settings for a found one."""
    models = dict(draft.models)
    taken = {*models, *(alias for model in models.values() for alias in model.aliases)}
    for found in (entry.model for entry in entries):
        own = models.get(found.id, Model())
        if not own.cmd and (found.id in models or found.id not in taken):
            aliases = (*own.aliases, *(alias for alias in found.aliases if alias not in taken))
            models[found.id] = replace(own, cmd=found.cmd, aliases=aliases)
    return replace(draft, models=models, budget="auto" if draft.budget is None else draft.budget)
