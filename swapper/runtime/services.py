"""What every process of a model shares."""

from collections.abc import Callable
from dataclasses import dataclass

from swapper.cache.snapshots.store import Store
from swapper.config.types import Config
from swapper.memory.accountant import Accountant
from swapper.scheduling import messages
from swapper.system.process import Watchdog
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs


@dataclass
class Services:
    config: Config
    events: Events
    store: Store
    accountant: Accountant
    watchdog: Watchdog
    jobs: Jobs
    dispatch: Callable[[messages.Event], None]
    has_rival: Callable[[str], bool]
