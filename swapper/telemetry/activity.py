"""The recent past, kept from the event stream."""

from collections import Counter, defaultdict, deque
from itertools import islice
from statistics import fmean
from typing import Any

from swapper.telemetry.events import Event
from swapper.telemetry.status import Totals, WorkAhead

KEPT_CHANGES = 2000
AVERAGED_REPLIES = 20
STOPPED_ON_PURPOSE = ("cancelled", "client_left")
TOTALS = ("tokens_reused", "tokens_evaluated", "tokens_generated", "seconds_saved")


def _no_totals() -> Counter[str]:
    return Counter(
        dict.fromkeys(("requests", "errors", "cancelled", "loads", "faults", *TOTALS), 0)
    )


def work_ahead_in(event: Event) -> WorkAhead:
    """The event may say more, such as for the log."""
    data = event.data
    return WorkAhead(
        model=data["model"],
        action=data["action"],
        at=event.at,
        tokens=data.get("tokens", 0),
        seconds=data.get("seconds", 0),
    )


def counts_of(work: WorkAhead) -> dict[str, Any]:
    """What a piece of work ahead adds to the fields of `Totals`."""
    match work.action:
        case "evaluated":
            return {"tokens_ahead": work.tokens, "seconds_ahead": work.seconds}
        case "tokens_used":
            return {"tokens_ahead_used": work.tokens}
        case "load":
            return {"loads_ahead": 1}
        case "load_used":
            return {"loads_ahead_used": 1}


class Activity:
    def __init__(self, kept_requests: int) -> None:
        self.kept_requests = kept_requests
        self._requests: deque[Event] = deque()
        self.changes: deque[dict[str, Any]] = deque(maxlen=KEPT_CHANGES)  # of models' states
        self._ahead: deque[tuple[str, WorkAhead]] = deque(maxlen=KEPT_CHANGES)  # with its owner
        self._loaded_ahead_for: dict[str, str] = {}  # the owner, by model
        self.totals = _no_totals()
        self._totals_of: defaultdict[str, Counter[str]] = defaultdict(_no_totals)
        self._reply_times: dict[str, deque[float]] = {}

    def record(self, event: Event) -> None:
        data = event.data
        if event.kind == "model":
            self.changes.append(data | {"at": event.at})
            self.totals["loads"] += data["load_seconds"] is not None
        elif event.kind == "fault":
            self.totals["faults"] += 1
        elif event.kind == "ahead":
            self._record_ahead(work_ahead_in(event), event.owner)
        elif event.kind == "request":
            self._requests.append(event)
            while len(self._requests) > self.kept_requests:
                self._requests.popleft()
            counts = {name: data[name] or 0 for name in TOTALS}
            if data["error"]:
                counts["cancelled" if data["error"] in STOPPED_ON_PURPOSE else "errors"] = 1
            for totals in self.totals, self._totals_of[event.owner]:
                totals.update(counts, requests=1)
            if not data["error"]:
                times = self._reply_times.setdefault(data["model"], deque(maxlen=AVERAGED_REPLIES))
                times.append(data["seconds"]["prompt"] + data["seconds"]["generation"])

    def _record_ahead(self, work: WorkAhead, owner: str) -> None:
        if work.action == "load":
            self._loaded_ahead_for[work.model] = owner
        elif work.action == "load_used":  # by anybody's request, which is not to learn of the load
            owner = self._loaded_ahead_for.pop(work.model, owner)
        self._ahead.append((owner, work))
        for totals in self.totals, self._totals_of[owner]:
            totals.update(counts_of(work))

    def ahead(self, owner: str | None, since: float) -> list[WorkAhead]:
        """The work done ahead after a Unix time, for one owner, or for None for all."""
        return [work for whose, work in self._ahead if work.at > since and owner in (None, whose)]

    def requests(self, owner: str | None, last: int | None = None) -> list[dict[str, Any]]:
        """The finished requests of one owner, or for None of all, among the `last` so many."""
        recent = islice(reversed(self._requests), last)
        return [event.data for event in recent if owner in (None, event.owner)][::-1]

    def totals_of(self, owner: str | None) -> Totals:
        return Totals(**(self.totals if owner is None else self._totals_of[owner]))

    def average_reply_seconds(self, model: str) -> float | None:
        times = self._reply_times.get(model)
        return fmean(times) if times else None
