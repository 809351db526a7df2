"""What is kept of a finished request, and the sums that are made of it. Pure."""

from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType

from swapper.telemetry.activity import STOPPED_ON_PURPOSE
from swapper.telemetry.status import Stages

Grouping = Literal["model", "key", "day"]
OWN_ROUTES = ("load",)  # of a request that no client has sent as such
PASSED_THROUGH = "/upstream"  # stands for every path that a client has chosen


class Figures(NamedTuple):
    """One request. Its fields are the columns of the history. Durations are in milliseconds."""

    at: float  # its end, as a Unix time
    day: str  # YYYY-MM-DD, where swapper ran
    model: str
    route: str
    status: int
    error: str | None
    has_failed: bool  # and was not cancelled, or left by its client
    cache: str | None
    tokens_reused: int
    tokens_evaluated: int
    tokens_generated: int
    queue: int
    load: int
    restore: int
    prompt: int
    generation: int
    total: int
    saved_by_cache: int
    saved_by_evaluating_ahead: int
    saved_by_loading_ahead: int


class Entry(NamedTuple):
    """A request's figures, and the key that they belong to."""

    owner: str  # the key's digest
    key_name: str | None
    figures: Figures


class Saved(Struct, frozen=True, kw_only=True):
    """Seconds that nobody had to wait, by what has spared them."""

    cache: float
    evaluated_ahead: float
    loaded_ahead: float


class UsageRow(Struct, frozen=True, kw_only=True):
    """The sums of one model, one key or one day."""

    model: str | UnsetType = UNSET
    day: str | UnsetType = UNSET
    key: str | UnsetType | None = UNSET  # its name
    key_id: str | UnsetType = UNSET  # tells keys without a name apart; empty for "no key"
    requests: int
    errors: int
    tokens_reused: int
    tokens_evaluated: int
    tokens_generated: int
    seconds_saved: float  # by reusing tokens, whether or not they were evaluated ahead
    saved: Saved
    seconds: Stages

    @property
    def tokens(self) -> int:
        return self.tokens_reused + self.tokens_evaluated + self.tokens_generated


class UsageReport(Struct, frozen=True, kw_only=True):
    """The reply of /api/usage."""

    rows: list[UsageRow]
    problem: str = ""  # why rows are missing, if any are


class Erased(Struct, frozen=True, kw_only=True):
    """The reply to an erasure."""

    erased: int  # requests
    left: list[str]  # damaged files that were set aside, and may still hold some


def figures_of(record: dict[str, Any], at: float, day: str) -> Figures:
    """The figures in a request's record, which hold nothing that its client has written."""
    reused = _count(record["tokens_reused"])
    share_ahead = min(1, record["tokens_ahead"] / reused) if reused else 0
    saved_by_reuse = _milliseconds(record["seconds_saved"])
    saved_ahead = round(saved_by_reuse * share_ahead)
    is_known_route = record["is_inference"] or record["route"] in OWN_ROUTES
    return Figures(
        at=at,
        day=day,
        model=record["model"],
        route=record["route"] if is_known_route else PASSED_THROUGH,
        status=record["status"],
        error=record["error"],
        has_failed=record["error"] not in (None, *STOPPED_ON_PURPOSE),
        cache=record["cache"],
        tokens_reused=reused,
        tokens_evaluated=_count(record["tokens_evaluated"]),
        tokens_generated=_count(record["tokens_generated"]),
        **{stage: _milliseconds(seconds) for stage, seconds in record["seconds"].items()},
        saved_by_cache=saved_by_reuse - saved_ahead,
        saved_by_evaluating_ahead=saved_ahead,
        saved_by_loading_ahead=_milliseconds(record["seconds_loaded_ahead"]),
    )


def _count(tokens: int | None) -> int:
    """A server may report any number, and one that is absurd would make every sum overflow."""
    return tokens if tokens and 0 < tokens < 2**31 else 0


def _milliseconds(seconds: float) -> int:
    return _count(round(seconds * 1000))
