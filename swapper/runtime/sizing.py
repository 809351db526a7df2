"""A model's size as it is run: options set at run time, and what to do when memory runs out."""

from dataclasses import dataclass, replace

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines import engine_for, failures
from swapper.engines.base import Size
from swapper.engines.estimator import fits
from swapper.errors import Refusal
from swapper.memory import needs
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import shortfall
from swapper.memory.needs import Figures
from swapper.system.devices import Memory, larger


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

    async def assess(self, model: Model, accountant: Accountant) -> Figures:
        """Bring the books up to date, and shed layers if the model may and has to."""
        figures = await accountant.assess(self.applied_to(model))
        budget, need = accountant.budget, accountant.need(self.applied_to(model)).memory
        if not (budget and need and figures.estimator and _may_shed_layers(model)):
            return figures
        if fits(need, budget) or (layers := figures.estimator.most_layers(budget)) is None:
            return figures
        self.fallback_layers, self.layers = layers, figures.estimator.layers
        return await accountant.assess(self.applied_to(model))

    def shrink_or_evict(self, model: Model, books: Accountant, beside: Memory, output: str) -> str:
        """After a load ran out of memory: what has changed for another try, if one is worth it.

        `beside` is what other models held that could have been unloaded.
        """
        if (figures := books.figures.get(model.id)) is None:
            return ""
        need, on_host = books.need(self.applied_to(model)).memory, failures.ran_out_on_host(output)
        if raised := needs.after_running_out(need or {}, beside, books.budget or {}, on_host):
            figures.at_least = larger(figures.at_least or {}, raised)
            return "after unloading more"
        estimator = figures.estimator if _may_shed_layers(model) and not on_host else None
        if failures.OUT_OF_MEMORY.search(output) and estimator and estimator.gpu_layers:
            self.fallback_layers, self.layers = estimator.gpu_layers * 3 // 4, estimator.layers
            return f"with {self.fallback_layers} of its {self.layers} layers on the GPU"
        return ""


def _may_shed_layers(model: Model) -> bool:
    return model.cpu_fallback and engine_for(model).can_resize


async def check_fit(resized: Model, model: Model, accountant: Accountant) -> None:
    """Raises Refusal."""
    if not engine_for(model).can_resize:
        message = f'"{model.id}" does not run llama-server directly. Change its `cmd` instead.'
        raise Refusal("invalid_request", message)
    figures, budget = await accountant.examine(resized), accountant.budget or {}
    need = needs.need_of(resized, figures, accountant.devices, budget).memory or {}
    if cause := shortfall(need, budget, accountant.taken):
        estimator = figures.estimator
        advice = estimator and estimator.advice(budget, ("--context", "--gpu-layers"))
        message = f'"{model.id}" stays as it is, as that size does not fit: {cause}. {advice or ""}'
        raise Refusal("model_never_fits", message.strip())


def shortage(model: Model, accountant: Accountant) -> str:
    """What a model that ran out of memory by itself needs, what there is, and what would fit."""
    room = accountant.budget or accountant.capacity
    sizes = [
        f"about {format_size(size)} on {device}, where there is {format_size(room[device])}"
        for device, size in (accountant.need(model).memory or {}).items()
        if device in room
    ]
    return f"It needs {'; '.join(sizes)}. {accountant.advice(model, room)}".strip() if sizes else ""
