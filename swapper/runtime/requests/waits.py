"""Sampling what a request waits for, less often as time goes on."""

import asyncio

from swapper.runtime import explain
from swapper.runtime.calls import Call, OpenCalls
from swapper.runtime.models.managed import Models
from swapper.scheduling.scheduler import Scheduler

FIRST_SAMPLE = 0.01  # seconds
SAMPLES_A_SECOND = 1000  # of all waiting requests together


class WaitSampler:
    def __init__(self, call: Call, calls: OpenCalls, scheduler: Scheduler, models: Models) -> None:
        self._call = call
        self._calls = calls
        self._scheduler = scheduler
        self._models = models
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._sample_in(0)

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _sample_in(self, seconds: float) -> None:
        seconds = max(seconds, FIRST_SAMPLE, len(self._calls) / SAMPLES_A_SECOND)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sample, seconds)

    def _sample(self, seconds: float) -> None:
        call = self._call
        if call.is_running:
            return
        if explain.is_in_line(call, self._scheduler):
            reason = explain.waiting_reason(call, self._scheduler, self._models)
            call.progress.waited_for[reason] += seconds
        self._sample_in(call.age / 2)
