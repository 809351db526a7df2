"""What all parts of the runtime share."""

from dataclasses import dataclass

from swapper.cache.caches import Caches
from swapper.config.types import Config
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.system.machine import Machine
from swapper.telemetry.events import Events
from swapper.telemetry.jobs import Jobs


@dataclass(kw_only=True)
class Services:
    config: Config  # only a reload replaces it, or a peer's new list of models
    machine: Machine
    events: Events
    jobs: Jobs
    accountant: Accountant
    caches: Caches

    @property
    def clock(self) -> Clock:
        return self.machine.clock
