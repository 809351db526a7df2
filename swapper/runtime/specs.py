"""The config, in the scheduler's terms."""

from swapper.config.types import Config, Model
from swapper.scheduling.eviction import Group, Memory, Spec

ONE_AT_A_TIME = Group("(default)")


def spec_of(model: Model, config: Config, need: Memory | None) -> Spec:
    return Spec(
        id=model.id,
        need=need,
        resident=model.resident,
        address=model.fixed_address,
        group=ONE_AT_A_TIME if config.budget is None else None,
        ttl=model.ttl or 0,
    )
