"""Noticing that a model runs on the CPU beside an idle GPU, which llama-server doesn't say."""

from collections.abc import Sequence
from typing import NamedTuple

from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.engines import why_gpu_is_idle
from swapper.memory.meter import Meter
from swapper.system.devices import HOST, Device, Unmeasured, measured_gpus_of
from swapper.telemetry.events import Events

LEAST_TO_SHOW = 256 * MIB  # where a driver can't attribute memory, a smaller model may go unseen


class _Verdict(NamedTuple):
    model: Model
    fingerprint: str
    why_idle: str


class IdleGpus:
    def __init__(self, devices: Sequence[Device], unmeasured: Unmeasured, events: Events) -> None:
        self._has_measured = bool(measured_gpus_of(devices))
        self._has_unmeasured = unmeasured.has_fast_gpu
        self._events = events
        self._verdicts: dict[str, _Verdict] = {}

    def why(self, model: Model) -> str:
        """Why the model left the GPU idle at its latest load, if it did."""
        verdict = self._verdicts.get(model.id)
        return verdict.why_idle if verdict and verdict.model == model else ""

    async def check(self, model: Model, fingerprint: str, meter: Meter) -> None:
        """After a load. Its program is asked only if the meter shows no GPU, and only once."""
        if meter.is_seen_on_gpu or not (self._has_measured or self._has_unmeasured):
            self._verdicts.pop(model.id, None)
            return
        verdict = self._verdicts.get(model.id)
        if verdict is None or (verdict.model, verdict.fingerprint) != (model, fingerprint):
            is_large = meter.held.get(HOST, 0) >= LEAST_TO_SHOW
            why_idle = await run_sync(
                lambda: why_gpu_is_idle(
                    model, is_measured=not self._has_unmeasured, would_show=is_large
                ),
                abandon_on_cancel=True,
            )
            verdict = self._verdicts[model.id] = _Verdict(model, fingerprint, why_idle)
        if verdict.why_idle:
            self._events.warn(f'"{model.id}" runs degraded: {verdict.why_idle}.')
