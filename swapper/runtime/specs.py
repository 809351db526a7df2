"""The config, in the scheduler's terms."""

from swapper.config.types import Config, Model
from swapper.memory.accountant import Accountant
from swapper.scheduling.eviction import Group, Limits, Spec
from swapper.scheduling.hold_turns import STRICT, HoldPolicy
from swapper.system.devices import Memory

ONE_AT_A_TIME = Group("")


def limits_of(config: Config, accountant: Accountant) -> Limits:
    holding = HoldPolicy() if config.hold_turns else STRICT
    return Limits(accountant.budget, config.combinations, holding, config.pools)


def spec_of(model: Model, config: Config, need: Memory | None) -> Spec:
    priorities = config.routing.scheduler.settings.fifo.priority
    names = (model.id, *model.aliases)
    return Spec(
        id=model.id,
        need=need,
        resident=model.resident,
        address=model.fixed_address,
        group=_group_of(model, config),
        evict_cost=config.evict_costs.get(model.id, 1),
        priority=next((priorities[name] for name in names if name in priorities), 0),
        ttl=model.ttl or 0,
        capacities={pool: n for pool, n in model.capacities.items() if n and pool in config.pools},
    )


def _group_of(model: Model, config: Config) -> Group | None:
    if (name := config.group_of.get(model.id)) is not None:
        group = config.groups[name]
        return Group(f"groups.{name}", group.swap, group.exclusive, group.persistent)
    has_other_rule = config.budget is not None or config.combinations is not None or config.pools
    return None if has_other_rule else ONE_AT_A_TIME
