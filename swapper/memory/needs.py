"""What a model needs: declared, else measured, else estimated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.estimator import Estimate, Estimator
from swapper.memory import learned
from swapper.memory.learned import Learned
from swapper.system.devices import HOST, Device, Memory, larger
from swapper.system.hashing import digest

Source = Literal["declared", "measured", "estimated", "unknown"]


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


def need_of(model: Model, known: Figures | None, devices: Sequence[Device], budget: Memory) -> Need:
    need = Need()
    if model.vram is not None:
        seen = known.learned.loaded if known and known.learned else {}
        need = Need(_declared(model, devices, budget, seen), "declared")
        if known and known.learned:  # too low a figure makes it run alone, and never bans it
            loaded = known.learned.loaded.items()
            need = raised_to(need, {d: min(size, budget.get(d, size)) for d, size in loaded})
    elif known and known.learned:
        need = Need(counted(known.learned, budget), "measured")
    elif known and known.estimate and known.estimator:
        need = Need(known.estimator.after_shrinking(known.estimate.memory, budget), "estimated")
    if known and known.at_least:
        return Need(larger(need.memory or {}, known.at_least), "measured")
    return need


def counted(figures: Learned, budget: Memory) -> Memory:
    """The peak. But growth past the budget only makes a model run alone; it doesn't ban it."""
    return {
        device: min(peak, max(budget.get(device, peak), figures.loaded.get(device, 0)))
        for device, peak in figures.peak.items()
    }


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
