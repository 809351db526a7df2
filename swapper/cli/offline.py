"""Answers worked out from the config, for when no swapper is running."""

import sys
from argparse import Namespace
from typing import Any

from msgspec.structs import replace

from swapper.cli.configs import find_config, read_source, source_of
from swapper.cli.recipes import Served
from swapper.config.checks import unknown_model
from swapper.config.types import Config, Model
from swapper.errors import CommandError, Refusal, printable
from swapper.memory.accountant import Accountant
from swapper.memory.needs import Need, gather
from swapper.memory.plan import describe_plan
from swapper.models import stores
from swapper.runtime import describe_stopped
from swapper.service import details
from swapper.service.guarded_source import GuardedSource
from swapper.service.usage import places, stored
from swapper.service.usage.figures import UsageReport
from swapper.service.usage.reports import parse_period
from swapper.system import presence
from swapper.system.clock import Clock
from swapper.telemetry.events import Events
from swapper.telemetry.status import ModelStatus, Speed


def books_of(config: Config) -> Accountant:
    clock = Clock()
    events = Events(clock)
    events.listen(lambda warning: print(warning.data["message"], file=sys.stderr))
    accountant = Accountant(config.budget, events, clock, config.models.values())
    for model in config.models.values():
        accountant.figures[model.id] = gather(model, accountant.devices, None, precise=False)
    return accountant


def has_stored_models() -> bool:
    stock = stores.read(everything=True)
    return bool(stock.models or stock.unusable)


def _books(source: GuardedSource) -> tuple[Config, Accountant]:
    config, warnings = read_source(source)
    for warning in warnings:
        print(printable(warning), file=sys.stderr)
    return config, books_of(config)


def list_models(args: Namespace) -> list[ModelStatus]:
    source = source_of(args)
    config, accountant = _books(source)
    speeds = stored.speeds(source.name)
    return [_status_of(model, config, accountant, speeds) for model in config.models.values()]


def show_model(args: Namespace) -> details.ModelDetails:
    source = source_of(args)
    config, accountant = _books(source)
    model = _model_named(args.name, config)
    speeds = stored.speeds(source.name)
    return details.describe(model, config, _status_of(model, config, accountant, speeds))


def _status_of(
    model: Model, config: Config, accountant: Accountant, speeds: dict[str, Speed]
) -> ModelStatus:
    status = describe_stopped(model, config, accountant.need(model), accountant.figures[model.id])
    return replace(status, speed=speeds.get(model.id, Speed()))


def usage(args: Namespace) -> UsageReport:
    seconds = _period_of(args)
    source = source_of(args)
    config, _ = read_source(source)
    return stored.report(config, source.name, args.by, seconds)


def usage_of_last_server(args: Namespace, port: int) -> UsageReport | None:
    """It may have served a folder or a config elsewhere. None if the config here has a history."""
    if find_config(None) and presence.exists(places.path_for(source_of(args).name)):
        return None
    keeper = places.last_served_on(port)
    if keeper is None:
        return None
    return stored.sums(keeper.config, args.by, _period_of(args), keeper.keep, {})


def _period_of(args: Namespace) -> float:
    try:
        return parse_period(args.since)
    except Refusal as refusal:
        raise CommandError(refusal.message) from None


def _model_named(name: str, config: Config) -> Model:
    model = config.find(name)
    if model is None:
        raise CommandError(printable(f"In this config {unknown_model(name, config)}"))
    return model


def served_models(args: Namespace) -> list[Served]:
    config, accountant = _books(source_of(args))
    default = config.find(config.default_model)
    served = []
    for model in (model for model in config.models.values() if not model.unlisted):
        facts = describe_stopped(model, config, Need(), accountant.figures[model.id])
        context = model.capabilities.context or facts.context
        served.append(Served(model.id, context, facts.kind, model.aliases, model is default))
    return sorted(served, key=lambda model: model.name)


def plan(args: Namespace) -> dict[str, Any]:
    config, accountant = _books(source_of(args))
    only = None
    if args.name:
        model = _model_named(args.name, config)
        only = model.id
        gather(model, accountant.devices, accountant.figures[only], precise=True)
    examined = [(model, accountant.figures[name]) for name, model in config.models.items()]
    return describe_plan(accountant, examined, only, None)
