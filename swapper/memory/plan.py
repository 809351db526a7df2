"""What the models would need and what fits, without loading any."""

from collections.abc import Sequence
from typing import Any

from swapper.config.types import Model
from swapper.engines.estimator import fits
from swapper.memory.accountant import Accountant
from swapper.memory.budget import Setting, resolve
from swapper.memory.needs import Figures, Room, estimate_of, need_of, own_fit, room_for
from swapper.system.devices import Memory

SLOT_COUNTS = (1, 2, 4, 8)


def describe_plan(
    accountant: Accountant,
    examined: Sequence[tuple[Model, Figures]],
    only: str | None,
    setting: Setting,
) -> dict[str, Any]:
    """`setting` tries another budget than the config's."""
    other = resolve(setting, accountant.devices, accountant.foreign)
    budget = other or accountant.budget or accountant.capacity
    whole = Room(accountant.devices, budget, accountant.foreign)
    staying = [(model, figures) for model, figures in examined if model.resident]
    rooms = {model.id: room_for(model, whole, staying) for model, _ in examined}
    needs = {model.id: need_of(model, figures, rooms[model.id]) for model, figures in examined}
    known = {name: need.memory for name, need in needs.items() if need.memory is not None}
    residents = {model.id for model, _ in examined if model.resident}

    def total(names: set[str]) -> Memory:
        return {d: sum(known.get(name, {}).get(d, 0) for name in names) for d in budget}

    def describe(model: Model, figures: Figures) -> dict[str, Any]:
        need = needs[model.id]
        held = total(residents - {model.id})
        room = {device: size - held[device] for device, size in budget.items()}
        estimator = figures.estimator
        estimate = estimate_of(figures, rooms[model.id])
        parts = estimate.parts if estimate else {}
        fit = own_fit(figures, rooms[model.id])
        sized = fit or estimator
        fits_alone = None if need.memory is None else fits(need.memory, room)
        trained = estimator.trained_context if estimator else 0
        return {
            "id": model.id,
            "memory": need.memory or {},
            "memory_source": need.source,
            "estimate": {
                device: {"weights": part.weights, "kv": part.cache, "buffers": part.buffers}
                for device, part in parts.items()
            },
            "context": sized.context if sized else None,
            "degraded": fit.describe_spill() if fit else "",
            "fits": fits_alone,
            "advice": estimator.advice(room) if estimator and fits_alone is False else "",
            "fits_beside": [
                other
                for other in known
                if other != model.id and model.id in known
                if fits(total(residents | {model.id, other}), budget)
            ],
            "slots": [
                {"slots": count, "context": estimator.largest_context(room, trained, count)}
                for count in SLOT_COUNTS
                if estimator
            ],
        }

    return {
        "budget": budget,
        "budget_is_set": (setting or accountant.setting) is not None,
        "all_fit_together": len(known) == len(needs) and fits(total(set(known)), budget),
        "models": [describe(m, figures) for m, figures in examined if only in (None, m.id)],
    }
