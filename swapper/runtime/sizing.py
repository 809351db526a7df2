"""A model's size as it is run: options set at run time, and what to do when memory runs out."""

from dataclasses import dataclass, replace

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.engines import failures
from swapper.engines.llama import flags, offload
from swapper.engines.llama.fitting import fits
from swapper.engines.llama.flags import Flags
from swapper.memory import needs
from swapper.memory.accountant import Accountant
from swapper.memory.needs import Facts, Memory


@dataclass(frozen=True)
class Options:
    slots: int | None = None
    context: int | None = None
    gpu_layers: int | None = None

    def applied_to(self, model: Model) -> Model:
        """The last of two equal flags wins. A declared size no longer holds."""
        given = zip(
            (flags.PARALLEL, flags.CONTEXT, flags.GPU_LAYERS),
            (self.slots, self.context, self.gpu_layers),
            strict=True,
        )
        words = [w for flag, n in given if n is not None for w in (flag.names[0], str(n))]
        return replace(model, cmd=(*model.cmd, *words), vram=None) if words else model


@dataclass
class Sizing:
    asked: Options = Options()
    fallback_layers: int | None = None  # set while it runs degraded
    layers: int = 0

    def applied_to(self, model: Model) -> Model:
        return Options(gpu_layers=self.fallback_layers).applied_to(self.asked.applied_to(model))

    @property
    def degraded(self) -> str:
        if self.fallback_layers is None:
            return ""
        return f"only {self.fallback_layers} of its {self.layers} layers fit on the GPU"


async def assess(model: Model, sizing: Sizing, accountant: Accountant) -> Facts:
    """Bring the books up to date, and shed layers if the model may and has to."""
    facts = await accountant.assess(sizing.applied_to(model))
    budget, fitting = accountant.budget, facts.fitting
    need = accountant.need(sizing.applied_to(model)).memory
    if not (model.cpu_fallback and budget and need and fitting and fitting.command.program):
        return facts
    if fits(need, budget) or (layers := fitting.most_layers(budget)) is None:
        return facts
    sizing.fallback_layers, sizing.layers = layers, fitting.files.layers
    return await accountant.assess(sizing.applied_to(model))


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
    fitting, command = facts.fitting, Flags.of(sizing.applied_to(model))
    if is_sure and not on_host and model.cpu_fallback and fitting and command.program:
        sizing.layers, asked = fitting.files.layers, offload.gpu_layers(command)
        if layers := sizing.layers if asked is None else min(asked, sizing.layers):
            sizing.fallback_layers = layers * 3 // 4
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
