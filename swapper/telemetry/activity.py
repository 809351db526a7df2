"""The recent past, kept from the event stream."""

from collections import Counter, deque
from collections.abc import Callable
from statistics import fmean
from typing import Any

from swapper.telemetry.events import Event

KEPT_CHANGES = 2000
AVERAGED_REPLIES = 20
TOTALS = ("tokens_reused", "tokens_evaluated", "tokens_generated", "seconds_saved")


class Activity:
    def __init__(self, kept_requests: Callable[[], int]) -> None:
        self._kept_requests = kept_requests
        self.requests: deque[dict[str, Any]] = deque()
        self.changes: deque[dict[str, Any]] = deque(maxlen=KEPT_CHANGES)  # of models' states
        self.totals = Counter(dict.fromkeys(("requests", "errors", "loads", "faults", *TOTALS), 0))
        self._reply_times: dict[str, deque[float]] = {}

    def record(self, event: Event) -> None:
        data = event.data
        if event.kind == "model":
            self.changes.append(data | {"at": event.at})
            self.totals["loads"] += data["load_seconds"] is not None
        elif event.kind == "fault":
            self.totals["faults"] += 1
        elif event.kind == "request":
            self.requests.append(data)
            while len(self.requests) > self._kept_requests():
                self.requests.popleft()
            self.totals.update({name: data[name] or 0 for name in TOTALS}, requests=1)
            if data["error"]:
                self.totals["errors"] += 1
            else:
                times = self._reply_times.setdefault(data["model"], deque(maxlen=AVERAGED_REPLIES))
                times.append(data["seconds"]["prompt"] + data["seconds"]["generation"])

    def average_reply_seconds(self, model: str) -> float | None:
        times = self._reply_times.get(model)
        return fmean(times) if times else None
