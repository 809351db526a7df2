"""A model's size as it is run: options set at run time, and what to do when memory runs out."""

from dataclasses import dataclass, field, replace

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines import engine_for
from swapper.engines.base import Size
from swapper.engines.estimator import Estimator, Spill, fits
from swapper.engines.failures import Killed, OutOfMemory
from swapper.errors import Refusal
from swapper.memory import needs
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import shortfall
from swapper.memory.needs import Figures
from swapper.system.devices import Memory, larger


@dataclass(frozen=True)
class Retry:
    """How a load that has failed for want of memory is tried again. It ends with that start."""

    change: str  # it completes the words "Trying again"
    at_least: Memory = field(default_factory=dict)  # to count it for, so that others make way
    is_proven: bool = False  # the server said that it ran out, so a load confirms that figure
    spill: Spill | None = None


@dataclass(frozen=True)
class Attempt:
    """A load that has failed."""

    need: Memory
    beside: Memory  # what other models held that could have been unloaded
    budget: Memory
    estimator: Estimator | None  # only for a model that may shed layers
    retry: Retry | None  # if it was one


def next_try(cause: OutOfMemory | Killed, failed: Attempt) -> Retry | None:
    """None if no other try is worth it."""
    match cause:
        case Killed() if failed.retry:
            return None
        case Killed():  # perhaps by the kernel, so try once and keep no figure
            return _with_more_room(failed, on_host=True, is_proven=False)
        case OutOfMemory(on_host=True):
            return _with_more_room(failed, on_host=True, is_proven=True)
        case OutOfMemory(on_host):
            return _with_more_room(failed, on_host, is_proven=True) or _with_less_on_gpu(failed)


def _with_more_room(failed: Attempt, on_host: bool | None, *, is_proven: bool) -> Retry | None:
    raised = needs.after_running_out(failed.need, failed.beside, failed.budget, on_host)
    if raised is None:
        return None
    earlier = failed.retry.at_least if failed.retry else {}
    return Retry("after unloading more", larger(earlier, raised), is_proven)


def _with_less_on_gpu(failed: Attempt) -> Retry | None:
    spill = failed.estimator.larger_spill(failed.budget) if failed.estimator else None
    return Retry(f"with {spill.description}", spill=spill) if spill else None


@dataclass
class Sizing:
    asked: Size = Size()
    fallback: Size = Size()  # what `cpuFallback` has moved to RAM for its latest start
    degraded: str = ""  # how that start has part of it in RAM, by that or by its server's choice
    retry: Retry | None = None

    def applied_to(self, model: Model) -> Model:
        """A declared size no longer holds then."""
        for size in (self.asked, self.fallback):
            if size != Size():
                model = replace(engine_for(model).resized(size), vram=None)
        return model

    def _fall_back(self, spill: Spill) -> None:
        experts_in_ram = spill.experts_in_ram or self.fallback.experts_in_ram
        self.fallback = Size(gpu_layers=spill.gpu_layers, experts_in_ram=experts_in_ram)
        self.degraded = spill.description

    def need(self, model: Model, accountant: Accountant) -> Memory | None:
        """What its next start counts for."""
        need = accountant.need(self.applied_to(model)).memory
        if self.retry and self.retry.at_least:
            return larger(need or {}, self.retry.at_least)
        return need

    async def assess(self, model: Model, accountant: Accountant) -> Figures:
        """Bring the books up to date, and shed layers if the model may and has to.

        Each start begins with all its layers, as memory may have become free since the last.
        """
        if self.retry:
            return await accountant.assess(self.applied_to(model))
        whole = Sizing(self.asked).applied_to(model)
        figures = await accountant.assess(whole)
        budget = accountant.budget
        need = accountant.need(whole).memory
        estimator = figures.estimator if _may_shed_layers(model) else None
        self.fallback = Size()
        self.degraded = ""
        if not (budget and need) or fits(need, budget):
            fit = needs.own_fit(figures, accountant.room_for(whole))
            self.degraded = fit.describe_spill() if fit else ""
            return figures
        spill = estimator.least_spill(budget) if estimator else None
        if spill is None:
            return figures
        self._fall_back(spill)
        return await accountant.assess(self.applied_to(model))

    def possible_retry(
        self, model: Model, accountant: Accountant, beside: Memory, cause: OutOfMemory | Killed
    ) -> Retry | None:
        """`beside` is what other models held that could have been unloaded."""
        figures = accountant.figures.get(model.id)
        if figures is None:
            return None
        estimator = figures.estimator if _may_shed_layers(model) else None
        failed = Attempt(
            need=self.need(model, accountant) or {},
            beside=beside,
            budget=accountant.budget or {},
            estimator=estimator,
            retry=self.retry,
        )
        return next_try(cause, failed)

    def plan_retry(
        self, model: Model, accountant: Accountant, beside: Memory, cause: OutOfMemory | Killed
    ) -> Retry | None:
        """After a failed load, have the next start make the retry that is possible."""
        self.retry = self.possible_retry(model, accountant, beside, cause)
        if self.retry and self.retry.spill:
            self._fall_back(self.retry.spill)
        return self.retry

    def give_up(self) -> None:
        """A start has failed for good, so the next one begins afresh."""
        self.retry = None

    def note_load(self, model: Model, accountant: Accountant) -> None:
        """Only now is it shown that more room was what the model lacked."""
        figures = accountant.figures.get(model.id)
        if figures and self.retry and self.retry.is_proven:
            figures.at_least = larger(figures.at_least or {}, self.retry.at_least)
        self.retry = None


def _may_shed_layers(model: Model) -> bool:
    return model.cpu_fallback and engine_for(model).can_resize


async def check_fit(resized: Model, model: Model, accountant: Accountant) -> None:
    """Raises Refusal if the model can't be given that size."""
    if not engine_for(model).can_resize:
        message = f'"{model.id}" does not run llama-server directly. Change its `cmd` instead.'
        raise Refusal("invalid_request", message)
    figures = await accountant.examine(resized)
    budget = accountant.budget or {}
    need = needs.need_of(resized, figures, accountant.room_for(resized)).memory or {}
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
