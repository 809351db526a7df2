"""/metrics. Labels come only from the config and from fixed lists, never from a request."""

from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from swapper.runtime import Runtime
from swapper.telemetry.activity import counts_of, work_ahead_in
from swapper.telemetry.events import Event
from swapper.telemetry.status import ModelStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LOADED = ("ready", "draining")
_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_MODEL_GAUGES: list[tuple[str, str, Callable[[ModelStatus], int]]] = [
    ("queue_depth", "Waiting requests.", lambda model: model.queued),
    ("requests_in_flight", "Running requests.", lambda model: model.in_flight),
    ("slots_active", "Busy slots.", lambda model: sum(slot.busy for slot in model.slots)),
    ("slots_total", "Slots, while it is loaded.", lambda model: len(model.slots)),
    ("model_loaded", "1 while it can answer.", lambda model: model.state in _LOADED),
]


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"swapper_{name}", meaning, labels=[label])
    for subject, value in values.items():
        family.add_metric([subject], value)
    return family


class Metrics(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._registry = prometheus.CollectorRegistry()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._requests = self._counter("requests", "Finished requests.")
        self._errors = self._counter("errors", "Failed and refused requests.", "model code")
        self._cache = self._counter("cache_uses", "Requests by their cache's place.", "model cache")
        self._loads = self._counter("loads", "Finished loads.")
        self._failures = self._counter("model_failures", "Failed starts and crashes.")
        self._faults = self._counter("faults", "Faults in swapper itself.", "job")
        self._saved = self._counter("cache_saved_seconds", "Evaluation that was spared.")
        self._written = self._counter("snapshot_written_bytes", "Bytes written to the disk.")
        kinds = ("reused", "evaluated", "generated")
        self._tokens = {kind: self._counter(f"tokens_{kind}", f"Tokens {kind}.") for kind in kinds}
        self._ahead = {  # by the field of the status's totals
            "tokens_ahead": self._counter("tokens_ahead", "Tokens evaluated ahead."),
            "tokens_ahead_used": self._counter("tokens_ahead_used", "Those that were reused."),
            "seconds_ahead": self._counter("evaluating_ahead_seconds", "The time that they took."),
            "loads_ahead": self._counter("loads_ahead", "Loads ahead of a request."),
            "loads_ahead_used": self._counter("loads_ahead_used", "Those whose request came."),
        }
        self._key_requests = self._counter("key_requests", "Requests by named key.", "key model")
        self._key_errors = self._counter("key_errors", "Errors by named key.", "key code")
        self._key_tokens = self._counter("key_tokens", "Tokens by named key.", "key kind")
        self._wait = self._histogram("queue_wait", "From arrival until the server is asked.")
        self._first = self._histogram("time_to_first_token", "From arrival until the first token.")
        self._load_time = self._histogram("load_duration", "From a start until it is ready.")
        self._registry.register(self)
        runtime.events.listen(self._record)

    def render(self) -> bytes:
        counters = [self._requests, self._loads, *self._tokens.values(), *self._ahead.values()]
        for name in self._runtime.config.models:  # so that a rate has a zero to start from
            for counter in counters:
                counter.labels(name)
        return prometheus.generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, by: str = "model") -> prometheus.Counter:
        return prometheus.Counter(f"swapper_{name}", meaning, by.split(), registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"swapper_{name}_seconds", meaning, ["model"], registry=self._registry, buckets=_SECONDS
        )

    def _record(self, event: Event) -> None:
        data = event.data
        model = data.get("model", "")
        if data.get("key"):
            self._record_key(data["key"], data)
        if event.kind == "request":
            self._record_request(model, data)
        elif event.kind == "ahead":
            for name, count in counts_of(work_ahead_in(event)).items():
                self._ahead[name].labels(model).inc(count)
        elif event.kind == "fault":
            self._faults.labels(data["job"]).inc()
        elif event.kind == "refusal":
            self._errors.labels("", data["code"]).inc()
        elif event.kind == "snapshot" and data["action"] == "written":
            self._written.labels(model).inc(data["bytes"])
        elif event.kind == "model" and data["state"] == "failed":
            self._failures.labels(model).inc()
        elif event.kind == "model" and data["load_seconds"] is not None:
            self._loads.labels(model).inc()
            self._load_time.labels(model).observe(data["load_seconds"])

    def _record_key(self, key: str, data: dict[str, Any]) -> None:
        """Count a request or a refusal for its named key."""
        if "model" in data:
            self._key_requests.labels(key, data["model"]).inc()
        if code := data.get("error") or data.get("code"):
            self._key_errors.labels(key, code).inc()
        for kind, tokens in self._known_tokens(data).items():
            self._key_tokens.labels(key, kind).inc(tokens)

    def _known_tokens(self, data: dict[str, Any]) -> dict[str, int]:
        counts = {kind: data.get(f"tokens_{kind}") for kind in self._tokens}
        return {kind: max(0, tokens) for kind, tokens in counts.items() if tokens is not None}

    def _record_request(self, model: str, data: dict[str, Any]) -> None:
        seconds = data["seconds"]
        waited = seconds["queue"] + seconds["load"] + seconds["restore"]
        self._requests.labels(model).inc()
        self._wait.labels(model).observe(waited)
        if error := data["error"]:
            self._errors.labels(model, error).inc()
        if data["cache"]:
            self._cache.labels(model, data["cache"]).inc()
        if data["tokens_evaluated"] is not None:
            if data["tokens_generated"] or not error:  # else it was cut before its first token
                self._first.labels(model).observe(waited + seconds["prompt"])
            self._saved.labels(model).inc(data["seconds_saved"])
        for kind, tokens in self._known_tokens(data).items():
            self._tokens[kind].labels(model).inc(tokens)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._runtime.status()
        for name, meaning, read in _MODEL_GAUGES:
            yield _gauge(name, meaning, "model", {model.id: read(model) for model in status.models})
        budgets = {name: device.budget or 0 for name, device in status.memory.items()}
        yield _gauge("memory_budget_bytes", "What models may take.", "device", budgets)
        used = {name: device.used for name, device in status.memory.items()}
        yield _gauge("memory_used_bytes", "What they count for.", "device", used)
        yield GaugeMetricFamily("swapper_paused", "1 during a pause.", status.paused)
        on_disk = status.snapshots.bytes
        yield GaugeMetricFamily("swapper_snapshot_bytes", "Snapshots on disk.", on_disk)
        in_ram = status.snapshots.memory.bytes
        yield GaugeMetricFamily("swapper_snapshot_memory_bytes", "Snapshots in RAM.", in_ram)
