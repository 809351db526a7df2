"""Sampling what a request waits for, less often as time goes on."""

import asyncio
import time

from swapper.runtime import explain
from swapper.runtime.calls import Call
from swapper.runtime.core import Core

FIRST_SAMPLE = 0.01  # seconds
SAMPLES_A_SECOND = 1000  # of all waiting requests together


class WaitSampler:
    def __init__(self, core: Core, call: Call) -> None:
        self._core, self._call = core, call
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._sample_in(0)

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _sample_in(self, seconds: float) -> None:
        seconds = max(seconds, FIRST_SAMPLE, len(self._core.calls) / SAMPLES_A_SECOND)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sample, seconds)

    def _sample(self, seconds: float) -> None:
        core, call = self._core, self._call
        if call.is_running:
            return
        if explain.is_in_line(call, core.scheduler):
            reason = explain.waiting_reason(call, core.scheduler, core.instances)
            call.progress.waited_for[reason] += seconds
        self._sample_in((time.monotonic() - call.arrived_at) / 2)
