"""Moving what a config says under a found model's alias to that model's id. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from swapper.config.problems import Report
from swapper.config.sections import Group, Matrix
from swapper.config.types import Config


def with_settings(names: Iterable[str], config: Config) -> list[str]:
    """Those of a found model's names under which the config has settings."""
    return [name for name in names if name in config.models and not config.models[name].cmd]


def id_for(written: str, first_name: str, config: Config) -> str:
    """A model keeps its first name, unless the config has given that to another model."""
    others = {name: model for name, model in config.models.items() if name != written}
    if first_name in others or any(first_name in model.aliases for model in others.values()):
        return written
    return first_name


def under_ids(config: Config, ids: Mapping[str, str], report: Report) -> Config:
    """`ids` is by alias. Groups and a matrix take only ids, so they are changed too."""
    if not ids:
        return config
    _copy_places(ids, report)
    models = {}
    for name, model in config.models.items():
        id = ids.get(name, name)
        models[id] = model
        if id != name:
            models[id] = replace(model, aliases=tuple(a for a in model.aliases if a != id))
    router = config.routing.router
    nested = replace(
        router.settings,
        groups=_groups(router.settings.groups, ids),
        matrix=_matrix(router.settings.matrix, ids),
    )
    return replace(
        config,
        models=models,
        groups=_groups(config.groups, ids),
        matrix=_matrix(config.matrix, ids),
        routing=replace(config.routing, router=replace(router, settings=nested)),
    )


def _copy_places(ids: Mapping[str, str], report: Report) -> None:
    """So that a later problem with those settings is still reported at its line."""
    places = dict(report.places)
    for alias, id in ids.items():
        written = f"models.{alias}"
        for key, place in report.places.items():
            if key == written or key.startswith(f"{written}."):
                places[f"models.{id}{key.removeprefix(written)}"] = place
    report.places = places


def _groups(groups: Mapping[str, Group], ids: Mapping[str, str]) -> dict[str, Group]:
    return {
        name: replace(group, members=tuple(ids.get(member, member) for member in group.members))
        for name, group in groups.items()
    }


def _matrix(matrix: Matrix | None, ids: Mapping[str, str]) -> Matrix | None:
    """Each alias becomes a var, so the sets can stay as they are written."""
    if matrix is None:
        return None
    own = {var: ids.get(name, name) for var, name in matrix.vars.items()}
    return replace(matrix, vars={**ids, **own})
