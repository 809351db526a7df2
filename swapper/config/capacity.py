"""The capacity router: pools, and what each model takes of them."""

from dataclasses import replace

from swapper.config.decoding import nearest
from swapper.config.problems import Report
from swapper.config.types import Config, Model

_SETTINGS = "routing.router.settings.capacity"
_MODEL_KEYS = ("capacities", "evict_cost")


def with_pools(config: Config, report: Report) -> Config:
    pools = config.routing.router.settings.capacity.pools
    _insist_on_values(config, report)
    if not pools and _SETTINGS not in report.excused:
        fix = "Add them, as in `settings: {capacity: {pools: {gpu: 24}}}`"
        report.error("routing.router.use", f"there are no pools. {fix}")
    for key in report.places:
        if key.startswith(f"{_SETTINGS}.") and key.split(".")[4] != "pools":
            report.error(key, "there is no such setting. Put each pool under `pools`")
    if pools:
        for model in config.models.values():
            _check_model(model, pools, report)
        _check_spillovers(config, pools, report)
    costs = {name: model.evict_cost for name, model in config.models.items()}
    return replace(config, pools=pools, evict_costs=costs)


def note_idle_keys(config: Config, report: Report) -> None:
    """For a config that has another router."""
    how = "`routing: {router: {use: capacity}}`"
    for key in _keys_of_pools(config):
        if key in report.places:
            report.warn(key, f"this has no effect without {how}", "note")
    for name, selector in config.selectors.items():
        if selector.strategy == "fit" and config.budget is None:
            cause = "there are no pools and no `budget`, so this can't tell what fits"
            outcome = "It takes the target for which groups or a matrix unload least"
            report.warn(f"selectors.{name}.strategy", f"{cause}. {outcome}", "note")


def _keys_of_pools(config: Config) -> list[str]:
    return [_SETTINGS, *(f"models.{name}.{key}" for name in config.models for key in _MODEL_KEYS)]


def _insist_on_values(config: Config, report: Report) -> None:
    """To ignore a wrong value here would let models run together that don't fit."""
    for key in _keys_of_pools(config):
        report.errors += report.excused.get(key, [])


def _check_model(model: Model, pools: dict[str, int], report: Report) -> None:
    for pool, amount in model.capacities.items():
        key = f"models.{model.id}.capacities.{pool}"
        if pool not in pools:
            fix = nearest(pool, pools) or f". Use one of: {', '.join(pools)}"
            report.error(key, f'there is no pool "{pool}"{fix}')
        elif amount > pools[pool]:
            cause = f"{amount} is more than the pool's {pools[pool]}, so it could never start"
            report.error(key, f"{cause}. Lower this, or enlarge the pool")


def _check_spillovers(config: Config, pools: dict[str, int], report: Report) -> None:
    for name, selector in config.selectors.items():
        if selector.strategy != "spillover":
            continue
        found = map(config.destination, selector.targets)
        models = {model.id: model for model in found if isinstance(model, Model)}
        for pool, size in pools.items():
            total = sum(model.capacities.get(pool, 0) for model in models.values())
            if total > size:
                cause = f'together these take {total} of "{pool}", which has {size}'
                fix = "Name models that fit together, or use `strategy: fit`"
                report.error(f"selectors.{name}.targets", f"{cause}. {fix}")
