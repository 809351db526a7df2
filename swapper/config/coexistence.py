"""Which models may run together: groups, a matrix, pools, and old profiles."""

from dataclasses import replace

from swapper.config import capacity, matrix
from swapper.config.checks import report_unknown
from swapper.config.problems import Report
from swapper.config.sections import Matrix
from swapper.config.types import Config


def settle_coexistence(config: Config, report: Report) -> Config:
    router = config.routing.router
    at = ""
    if config.groups and config.matrix:
        report.error("matrix", "`matrix` and `groups` can't both be used. Remove one")
    if router.use != "group" or router.settings.groups or router.settings.matrix:
        if (config.groups or config.matrix) and router.use == "capacity":
            report.error("routing.router", "pools replace `groups` and `matrix`. Remove those")
        elif config.groups or config.matrix:
            report.error("routing.router", "this repeats `groups` or `matrix`. Keep one spelling")
        at = "routing.router.settings."
        uses_matrix = router.use == "matrix"
        if uses_matrix and router.settings.matrix is None:
            report.error("routing.router.use", "there is no matrix. Add `settings.matrix`")
        config = replace(config, groups=router.settings.groups, matrix=None)
        if uses_matrix:
            config = replace(config, groups={}, matrix=router.settings.matrix)
    if router.use == "capacity":
        config = capacity.with_pools(replace(config, groups={}), report)
    else:
        capacity.note_idle_keys(config, report)
    _check_groups(config, at, report)
    for name in config.routing.scheduler.settings.fifo.priority:
        if not config.find(name):
            key = f"routing.scheduler.settings.fifo.priority.{name}"
            report_unknown(key, name, config, report)
    if config.matrix:
        return _with_matrix(config, config.matrix, f"{at}matrix", report)
    return _with_old_profiles(config, report)


def _check_groups(config: Config, at: str, report: Report) -> None:
    group_of: dict[str, str] = {}
    for name, group in config.groups.items():
        for index, member in enumerate(group.members):
            key = f"{at}groups.{name}.members.{index}"
            if member not in config.models:
                report_unknown(key, member, config, report)
            elif group_of.setdefault(member, name) != name:
                report.error(key, f'"{member}" is already in "{group_of[member]}". Keep it in one')


def _with_matrix(config: Config, section: Matrix, at: str, report: Report) -> Config:
    def model_of(name: str) -> str | None:
        found = section.vars.get(name, name)
        if found not in config.models and config.may_be_a_file(found):
            gone.add(found)
        return found if found in config.models or found in gone else None

    gone: set[str] = set()
    for part, names in (("vars", section.vars), ("evict_costs", section.evict_costs)):
        for name in names:
            if not model_of(name):
                report_unknown(f"{at}.{part}.{name}", section.vars.get(name, name), config, report)
    if not section.sets:
        report.error(at, "a matrix needs `sets`. Add one, such as `both: a & b`")
    try:
        limit = config.limits.matrix_combinations
        combinations = matrix.expand(section.sets, model_of, config.models, limit)
    except matrix.MatrixError as error:
        report.error(f"{at}.sets.{error.set_name}", str(error))
        return config
    for name in sorted(gone):
        report_unknown(at, name, config, report)
    costs = {model_of(name) or name: cost for name, cost in section.evict_costs.items()}
    return replace(config, combinations=tuple(combinations), evict_costs=costs)


def _with_old_profiles(config: Config, report: Report) -> Config:
    """`name: [a, b]` once ran those models together. That is what a matrix does now."""
    lists = {name: p for name, p in config.profiles.items() if isinstance(p, tuple)}
    if not lists or config.budget is not None or config.pools:
        return config
    if config.groups:
        report.warn("profiles", "`groups` decide what runs together, so these only give names")
        return config
    found = ((config.find(name) for name in members) for members in lists.values())
    combinations = (frozenset(model.id for model in models if model) for models in found)
    return replace(config, combinations=tuple(combinations))
