"""What will go wrong with a valid config, as far as that can be told before anything runs."""

import importlib.util
from collections.abc import Iterator

from swapper.config.problems import Report
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.parking import parking_for

NEEDS_EXTRA = 'needs an extra. Install swapper again from its clone, as ".[cluster]"'


def diagnose(config: Config, report: Report) -> None:
    if config.cluster and not importlib.util.find_spec("nats"):
        report.warn("cluster", f"this {NEEDS_EXTRA}")
    if config.cluster and len(config.cluster.secret) < 16:
        report.warn("cluster.secret", "this is short enough to guess. Use `openssl rand -hex 32`")
    for model in config.models.values():
        if model.cmd:
            _diagnose_command(model, config, report)
    report.warnings[:] = dict.fromkeys(report.warnings)


def _diagnose_command(model: Model, config: Config, report: Report) -> None:
    is_found = model.found_at is not None
    key = f"models.{model.id}.{'args' if is_found else 'cmd'}"
    if is_found and config.discovered.args and key not in report.places:
        key = "discovered.args"
    if problem := engine_for(model).missing_program():
        report.warn(key, problem.removesuffix("."), "missing program")
    for problem in _problems(model, bool(config.snapshots)):
        report.warn(key, problem)


def _problems(model: Model, snapshots: bool) -> Iterator[str]:
    engine = engine_for(model)
    yield from engine.warnings(snapshots=snapshots)
    if parking := parking_for(model):
        yield from parking.warnings()
        if engine.is_named():
            yield "llama-server can't be parked, so it is saved and stopped. Remove `park`"
    if "#" in model.cmd or any(word.startswith(" -") for word in model.cmd):
        fix = "Write `cmd: |`, with comments on lines of their own"
        yield f"a comment or a final \\ has become an argument. {fix}"
