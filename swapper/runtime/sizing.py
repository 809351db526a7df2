"""A model's size as it is run: options set at run time, and what to do when memory runs out."""

from dataclasses import dataclass, replace

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines import engine_for, failures
from swapper.engines.base import Size
from swapper.engines.estimates import fits
from swapper.errors import Refusal
from swapper.memory import needs
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import shortfall
from swapper.memory.needs import Facts, Memory


@dataclass
class Sizing:
    asked: Size = Size()
    fallback_layers: int | None = None  # set while it runs degraded
    layers: int = 0

    def applied_to(self, model: Model) -> Model:
        """A declared size no longer holds then."""
        for size in (self.asked, Size(gpu_layers=self.fallback_layers)):
            if size != Size():
                model = replace(engine_for(model).resized(size), vram=None)
        return model

    @property
    def degraded(self) -> str:
        if self.fallback_layers is None:
            return ""
        return f"only {self.fallback_layers} of its {self.layers} layers fit on the GPU"


async def assess(model: Model, sizing: Sizing, accountant: Accountant) -> Facts:
    """Bring the books up to date, and shed layers if the model may and has to."""
    facts = await accountant.assess(sizing.applied_to(model))
    budget, estimator = accountant.budget, facts.estimator
    need = accountant.need(sizing.applied_to(model)).memory
    if not (model.cpu_fallback and budget and need and estimator and engine_for(model).can_resize):
        return facts
    if fits(need, budget) or (layers := estimator.most_layers(budget)) is None:
        return facts
    sizing.fallback_layers, sizing.layers = layers, estimator.layers
    return await accountant.assess(sizing.applied_to(model))


async def check_fit(resized: Model, model: Model, accountant: Accountant) -> None:
    """Raises Refusal."""
    if not engine_for(model).can_resize:
        message = f'"{model.id}" does not run llama-server directly. Change its `cmd` instead.'
        raise Refusal("invalid_request", message)
    facts, budget = await accountant.examine(resized), accountant.budget or {}
    need = needs.need_of(resized, facts, accountant.devices, budget).memory or {}
    if cause := shortfall(need, budget, accountant.taken):
        advice = facts.estimator and facts.estimator.advice(budget, ("--context", "--gpu-layers"))
        message = f'"{model.id}" stays as it is, as that size does not fit: {cause}. {advice or ""}'
        raise Refusal("model_never_fits", message.strip())


def shrink_or_evict(
    model: Model,
    sizing: Sizing,
    accountant: Accountant,
    beside: Memory,
    output: str,
    exit_code: int | None,
) -> str | None:
    """After a failed load: what has been changed for another try, if one is worth it.

    `beside` is what other models held that could have been unloaded.
    """
    facts, budget = accountant.facts.get(model.id), accountant.budget or {}
    is_sure = failures.ran_out_of_memory(output)
    # The kernel's killer leaves no word, and llama-server often dies before it has written its own.
    if facts is None or not (is_sure or (exit_code or 0) < 0):
        return None
    need = accountant.need(sizing.applied_to(model)).memory or {}
    on_host = failures.ran_out_on_host(output)
    if raised := needs.after_running_out(need, beside, budget, on_host):
        facts.at_least = needs.larger(facts.at_least or {}, raised)
        return "after unloading more"
    estimator = facts.estimator if model.cpu_fallback and engine_for(model).can_resize else None
    if is_sure and not on_host and estimator and estimator.gpu_layers:
        sizing.fallback_layers, sizing.layers = estimator.gpu_layers * 3 // 4, estimator.layers
        return f"with {sizing.fallback_layers} of its {sizing.layers} layers on the GPU"
    return None


def shortage(model: Model, accountant: Accountant) -> str:
    """What a model that ran out of memory by itself needs, what there is, and what would fit."""
    room = accountant.budget or accountant.capacity
    sizes = [
        f"about {format_size(size)} on {device}, where there is {format_size(room[device])}"
        for device, size in (accountant.need(model).memory or {}).items()
        if device in room
    ]
    return f"It needs {'; '.join(sizes)}. {accountant.advice(model, room)}".strip() if sizes else ""
