"""What a model needs: declared, else measured, else estimated."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from swapper.config.types import Model
from swapper.config.units import GIB
from swapper.engines import engine_for
from swapper.engines.estimator import Estimate, Estimator, OwnFit
from swapper.memory import learned
from swapper.memory.learned import Learned
from swapper.system.devices import HOST, Device, Memory, larger
from swapper.system.hashing import digest

Source = Literal["declared", "measured", "estimated", "unknown"]
NEARLY = GIB  # a server that comes this close to a budget has taken all of it


@dataclass(frozen=True)
class Need:
    memory: Memory | None = None
    source: Source = "unknown"


@dataclass
class Figures:
    """All that is known of one command with one set of files."""

    key: str
    estimator: Estimator | None
    estimate: Estimate | None
    learned: Learned | None = None
    is_precise: bool = False  # the precise estimate has been tried
    at_least: Memory | None = None  # shown by running out of memory
    is_in_doubt: bool = False  # `learned` may hold another program's memory, so it isn't stored
    warning: str = ""


@dataclass(frozen=True)
class Room:
    """What there is for a model once all that can make way for it has gone."""

    devices: Sequence[Device]
    budget: Memory
    foreign: Memory  # what other programs hold
    resident: Memory = field(default_factory=dict)  # what resident models need

    @property
    def free(self) -> Memory:
        """What its server will find free."""
        return {
            d.name: d.total - self.foreign.get(d.name, 0) - self.resident.get(d.name, 0)
            for d in self.devices
        }

    @property
    def allowed(self) -> Memory:
        return {d: max(0, size - self.resident.get(d, 0)) for d, size in self.budget.items()}


def room_for(model: Model, room: Room, residents: Iterable[tuple[Model, Figures | None]]) -> Room:
    """The room beside the resident models. One of those has only the earlier ones beside it."""
    for other, figures in residents:
        if other.id == model.id:
            break
        need = need_of(other, figures, room).memory or {}
        room = replace(room, resident=Counter(room.resident) + Counter(need))
    return room


def gather(
    model: Model, devices: Sequence[Device], known: Figures | None, *, precise: bool
) -> Figures:
    """Reads files and may run a program. `known` is kept if nothing has changed since."""
    # Stored figures are named by this, which has never held an AMD card's id.
    engine = engine_for(model)
    names = [(d.name, d.uuid * ("cuda" in d.name)) for d in devices]
    figures = known
    key = digest(engine.fingerprint(), names)
    if figures and figures.key == key and figures.estimator is None:  # it may have been downloaded
        figures.estimator = engine.estimator(devices)
        figures.estimate = figures.estimator.estimate() if figures.estimator else None
    if figures is None or figures.key != key:
        learned.rename(digest(engine.earlier_fingerprint(), names), key)
        estimator = engine.estimator(devices)
        figures = Figures(key, estimator, estimator.estimate() if estimator else None)
        try:
            figures.learned = learned.read(key)
            figures.at_least = figures.learned.at_least if figures.learned else None
        except ValueError as error:
            figures.warning = f'{error}, so "{model.id}" will be measured again.'
    if precise and figures.estimator and not (figures.is_precise or figures.learned or model.vram):
        figures.estimate = figures.estimator.precise_estimate() or figures.estimate
        figures.is_precise = True
    return figures


def own_fit(known: Figures | None, room: Room) -> OwnFit | None:
    """How the model's server will size itself. None if it won't, or would go past the budget."""
    if not (known and known.estimator and known.estimate):
        return None
    if known.estimate.parts.keys() <= {HOST}:  # as with a build that can't use the GPU
        return None
    fit = known.estimator.own_fit(room.free)
    allowed = room.allowed
    if fit is None or any(size > allowed.get(gpu, size) + NEARLY for gpu, size in fit.room.items()):
        return None
    return fit


def estimate_of(known: Figures | None, room: Room) -> Estimate | None:
    """The estimate for the model as its server will have sized it."""
    fit = own_fit(known, room)
    if fit and fit.estimate:
        return fit.estimate
    return known.estimate if known else None


def need_of(model: Model, known: Figures | None, room: Room) -> Need:
    devices = room.devices
    budget = room.budget
    need = Need()
    if model.vram is not None:
        seen = known.learned.loaded if known and known.learned else {}
        need = Need(_declared(model, devices, budget, seen), "declared")
        if known and known.learned:  # too low a figure makes it run alone, and never bans it
            loaded = known.learned.loaded.items()
            need = raised_to(need, {d: min(size, budget.get(d, size)) for d, size in loaded})
    elif known and known.learned:
        measured = counted(known.learned, budget)
        need = Need(_after_fitting(measured, own_fit(known, room), room.allowed), "measured")
        if any(device.name in measured and not device.is_measured for device in devices):
            need = replace(need, source="estimated")
    elif known and known.estimate and known.estimator:
        fit = own_fit(known, room)
        estimated = known.estimate.memory
        if fit and fit.estimate:  # it takes all of each GPU, so nothing may stay there
            whole = {gpu: room.allowed.get(gpu, size) for gpu, size in fit.room.items()}
            estimated = fit.estimate.memory | whole
        need = Need(_after_fitting(estimated, fit, room.allowed), "estimated")
    if known and known.at_least:
        return Need(larger(need.memory or {}, known.at_least), "measured")
    return need


def _after_fitting(memory: Memory, fit: OwnFit | None, allowed: Memory) -> Memory:
    """A server that sizes itself takes less of a GPU when less is free, and more RAM instead."""
    if fit is None:
        return memory
    limits = {gpu: allowed.get(gpu, size) for gpu, size in fit.room.items()}
    fitted = {device: min(size, limits.get(device, size)) for device, size in memory.items()}
    on_gpus = sum(memory.get(gpu, 0) for gpu in fit.room)
    has_filled_them = on_gpus >= sum(size - NEARLY for size in fit.room.values())
    if fit.spill and fit.estimate and has_filled_them:
        return larger(fitted, {HOST: fit.estimate.memory[HOST]})
    return fitted


def counted(figures: Learned, budget: Memory) -> Memory:
    """The peak. But growth past the budget only makes a model run alone; it doesn't ban it."""
    return {
        device: min(peak, max(budget.get(device, peak), figures.loaded.get(device, 0)))
        for device, peak in figures.peak.items()
    }


def short_of(whole: Memory, held: Memory, gpus: Sequence[str]) -> list[str]:
    """Those of these GPUs on which a model holds less than an earlier load has shown it to take."""
    return [gpu for gpu in gpus if gpu not in whole or held.get(gpu, 0) < whole[gpu] * 0.98]


def raised_to(need: Need, taken: Memory) -> Need:
    """On the devices that it counts on, no less than what it has been seen to take."""
    known = need.memory or {}
    beyond = {device: size for device, size in taken.items() if size > known.get(device, size)}
    return Need({**known, **beyond}, "measured") if beyond else need


def _declared(model: Model, devices: Sequence[Device], budget: Memory, seen: Memory) -> Memory:
    """`seen` is what it has held, which tells the GPUs better than its command does."""
    assert model.vram is not None
    if isinstance(model.vram, dict):
        return {device.lower(): size for device, size in model.vram.items()}
    shares = engine_for(model).gpu_shares(devices)
    on_gpus = {device: size for device, size in seen.items() if device != HOST}
    if shares and on_gpus and not shares.keys() <= on_gpus.keys():
        shares = {device: size / sum(on_gpus.values()) for device, size in on_gpus.items()}
    if shares:
        return {device: int(model.vram * share) for device, share in shares.items()}
    known = {device.name for device in devices}
    unseen = [device for device in budget if device not in known]  # a GPU that only the user knows
    return {unseen[0] if unseen else HOST: model.vram}


def after_running_out(
    need: Memory, others: Memory, budget: Memory, on_host: bool | None
) -> Memory | None:
    """A figure that would not have fitted beside `others`. None if they were not in its way."""
    shared = [device for device in need if others.get(device) and device in budget]
    suspects = [d for d in shared if on_host is None or (d == HOST) == on_host]
    raised = {d: min(budget[d], max(need[d] * 5 // 4, budget[d] - others[d] + 1)) for d in suspects}
    return raised if any(size > need[device] for device, size in raised.items()) else None
