"""Where one process of a model stands in its life, and how that life is cut short."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

import anyio

from swapper.engines.failures import Cause
from swapper.runtime.models.use import Report
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.system.devices import Memory
from swapper.telemetry.jobs import Jobs

LAST_GRACE = 2  # for saving, and again for stopping, once the user won't wait any longer

Purpose = Literal["request", "load", "preload"]  # of a start
Stage = Literal["loading", "serving", "parked", "waking"]


@dataclass(frozen=True)
class Failure:
    message: str  # it may quote the server's output
    stage: Stage
    cause: Cause | None = None  # if it is one that another try could mend


class Life:
    def __init__(self, name: str, services: Services, report: Report) -> None:
        self._name = name
        self._services = services
        self._report = report
        self.stage: Stage = "loading"
        self.started_at = services.clock.now()  # or was last woken
        self.ready_at: float | None = None  # once it has had a turn
        self.failure: Failure | None = None
        self.stop_reason = ""  # if it stops by its own decision
        self.may_be_stuck = False  # then it gets little time to stop
        self.stopping = anyio.CancelScope()
        self.gone = anyio.Event()  # with its memory free
        self._loaded_at = 0.0
        self._download_seconds = 0.0
        self._lasting = anyio.CancelScope()
        self._failed = anyio.Event()

    @contextlib.asynccontextmanager
    async def lasting(self) -> AsyncIterator[Jobs]:
        """A failure cancels the body and the jobs. A fault costs this process, not the service."""
        events = self._services.events
        try:
            with self._lasting:
                async with anyio.create_task_group() as tasks:
                    yield Jobs(tasks, events)
                    tasks.cancel_scope.cancel()
        except Exception as error:
            fault = events.fault("running a model", error)
            self.fail(f"was stopped by {fault}. See swapper's log.")

    # Its stages

    def note_load(self, downloaded_at: float) -> float:
        """Returns the seconds that the load has taken, without any download before it."""
        self._loaded_at = self._services.clock.now()
        self._download_seconds = max(0.0, downloaded_at - self.started_at)
        return self._loaded_at - self.started_at - self._download_seconds

    def begin_turn(self, parked_need: Memory | None, slots: int | None) -> None:
        self.stage = "serving"
        self.ready_at = self._loaded_at
        self._report(messages.Started(self._name, self._download_seconds, parked_need, slots))

    def begin_parking(self) -> None:
        self.stage = "parked"

    def begin_waking(self) -> None:
        self.stage = "waking"
        self.started_at = self._services.clock.now()

    def note_waking(self) -> float:
        """Returns the seconds that it has taken."""
        return self.note_load(downloaded_at=0)

    # Its end

    def fail(self, what: str, cause: Cause | None = None) -> None:
        """`what` follows the model's name in a sentence. The first failure stands."""
        if self.failure is None:
            message = self._services.config.redact(f'Model "{self._name}" {what}')
            self.failure = Failure(message, self.stage, cause)
            self._report(messages.Broke(self._name))
            self._failed.set()
        self._lasting.cancel()

    def give_up(self) -> None:
        """The server no longer answers."""
        self.may_be_stuck = True
        self.fail("stopped answering, so swapper is replacing it.")

    def resign(self, reason: str) -> None:
        """It will stop in the usual way, though nobody has ordered that."""
        self.stop_reason = reason
        self._report(messages.Broke(self._name))

    def abandon(self, *, may_miss_a_signal: bool) -> None:
        """Stop at once, without saving. llama-server may miss a signal while it starts."""
        self.may_be_stuck = may_miss_a_signal
        self._lasting.cancel()

    def hurry(self) -> None:
        """It is being stopped, and may be frozen."""
        now = anyio.current_time()
        self.may_be_stuck = True
        self._lasting.deadline = min(self._lasting.deadline, now + LAST_GRACE)
        self.stopping.deadline = min(self.stopping.deadline, now + 2 * LAST_GRACE)

    async def wait_for_failure(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._failed.wait()
