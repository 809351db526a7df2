"""What a history says while no swapper is running. It blocks, and changes nothing."""

import contextlib
from collections.abc import Mapping

from swapper.config.types import Config
from swapper.service.usage import places
from swapper.service.usage.database import Database, HistoryError
from swapper.service.usage.figures import Grouping, UsageReport
from swapper.service.usage.reports import IS_OFF, key_names, start_of
from swapper.system.clock import Clock
from swapper.telemetry.status import Speed


def report(config: Config, config_name: str, by: Grouping, seconds: float) -> UsageReport:
    settings = config.history_settings
    if settings is None:
        return UsageReport(rows=[], problem=IS_OFF)
    return sums(config_name, by, seconds, settings.keep, key_names(config))


def sums(
    config_name: str, by: Grouping, seconds: float, keep: float, names: Mapping[str, str]
) -> UsageReport:
    """A key that is not in `names` has the name that it had at its last request."""
    database = Database(places.path_for(config_name))
    since = start_of(seconds, keep, Clock().wall())
    try:
        return UsageReport(rows=database.sums(by, since, None, names))
    except HistoryError as error:
        return UsageReport(rows=[], problem=f"{database.path} {error}.")


def speeds(config_name: str) -> dict[str, Speed]:
    with contextlib.suppress(HistoryError):
        timings = Database(places.path_for(config_name)).timings()
        return {model: sums.speed() for model, sums in timings.items()}
    return {}
