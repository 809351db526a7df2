"""What each model needs, and what the budget is."""

from dataclasses import dataclass
from typing import Literal

from swapper.config.types import Config, Model

HOST = "host"
Source = Literal["declared", "measured", "estimated", "unknown"]


@dataclass(frozen=True)
class Need:
    memory: dict[str, int] | None = None
    source: Source = "unknown"


def declared_need(model: Model) -> Need:
    if model.vram is None:
        return Need()
    return Need(model.vram if isinstance(model.vram, dict) else {HOST: model.vram}, "declared")


def budget_of(config: Config) -> dict[str, int] | None:
    if config.budget is None:
        return None
    budget = config.budget if isinstance(config.budget, dict) else {HOST: config.budget}
    return {device: size for device, size in budget.items() if isinstance(size, int)}
