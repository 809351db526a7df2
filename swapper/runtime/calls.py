"""The record of one client request, and the list of those that are open."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import anyio

from swapper.cache.conversations import Conversation, CutCounts, Usage
from swapper.cache.reasons import Explanation, Reason
from swapper.cache.server_cache import SlotAsk, SlotGrant
from swapper.config.types import Config
from swapper.engines.capabilities import Fields
from swapper.errors import Refusal
from swapper.scheduling.callers import Lane, Priority
from swapper.system import descriptors
from swapper.system.clock import Clock
from swapper.telemetry.status import RequestRecord, Stages

LOAD = "load"  # the route of a call that only wants its model loaded


@dataclass
class Progress:
    """What the runtime has done for a request. Only `Requests` writes it."""

    number: int = 0
    phase: Literal["held", "queued", "fetching", "slot", "running"] = "queued"
    was_held_back: bool = False  # by its key's concurrency, or to let others go first
    place: int = 0  # in the order of admissions
    node: str | None = None  # another node that has it
    granted_at: float | None = None
    load_seconds: float = 0.0
    restore_seconds: float = 0.0
    held_seconds: float = 0.0  # in the middle of its reply, after an overflow
    saved_seconds: float = 0.0
    tokens_ahead: int = 0
    seconds_loaded_ahead: float = 0.0
    waited_for: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    slot_ask: SlotAsk | None = None
    grant: SlotGrant | None = None
    salt: Fields = field(default_factory=dict)  # for a server whose cache swapper can't manage
    no_reuse_reason: str = ""
    is_forgotten: bool = False  # nothing of it may be kept

    @property
    def slot(self) -> int | None:
        return self.grant.slot if self.grant else None

    @property
    def cache(self) -> str | None:
        """Where its cache came from."""
        if self.no_reuse_reason:
            return "miss"
        return self.grant.cache if self.grant else None


@dataclass
class Result:
    """What a request's client was sent. Only the end of that connection writes it."""

    status: int = 0
    error: str | None = None
    message: str = ""  # of the model's own error
    first_byte_at: float | None = None
    usage: Usage | None = None
    cut_counts: CutCounts | None = None  # of a stream that ended before its server gave `usage`


class Interruption:
    """How a request is ended from outside, as by a cancel or a shutdown."""

    def __init__(self) -> None:
        self.refusal: Refusal | None = None  # to tell its client
        self._scopes: list[anyio.CancelScope] = []

    @contextlib.contextmanager
    def scope(self) -> Iterator[anyio.CancelScope]:
        """The request's work runs in one. An interruption cancels the innermost."""
        with anyio.CancelScope() as scope:
            if self.refusal:
                scope.cancel()
            self._scopes.append(scope)
            try:
                yield scope
            finally:
                self._scopes.remove(scope)

    def interrupt(self, refusal: Refusal) -> None:
        self.refusal = refusal
        if self._scopes:
            self._scopes[-1].cancel()


@dataclass(frozen=True, eq=False)
class Call:
    """What was asked is frozen. `progress` and `result` each have one writer."""

    model: str
    route: str
    clock: Clock
    owner: str = ""  # a digest of its API key
    key_name: str = ""
    is_admins: bool = False  # else it is told no path, and nothing of a server's output
    priority: Priority = Priority.NORMAL
    concurrency: int = 0  # its key's, or 0 for any
    is_inference: bool = False  # and not a load, a poll, or passed through as under /upstream
    takes_slot: bool = False  # as an embedding does, though it has no conversation
    conversation: Conversation | None = None
    ttl: float | None = None  # how long its model is to stay loaded afterwards
    progress: Progress = field(default_factory=Progress)
    result: Result = field(default_factory=Result)
    interruption: Interruption = field(default_factory=Interruption)
    started: float = field(init=False)  # as a Unix time
    arrived_at: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "started", self.clock.wall())
        object.__setattr__(self, "arrived_at", self.clock.now())

    @property
    def tag(self) -> str:
        return (self.conversation and self.conversation.tag) or ""

    @property
    def lane(self) -> Lane | None:
        asks = self.conversation
        if asks:
            return Lane(asks.tag, asks.slot)
        return Lane() if self.takes_slot else None

    @property
    def is_running(self) -> bool:
        return self.progress.phase == "running"

    @property
    def age(self) -> float:
        """The seconds since its arrival."""
        return self.clock.now() - self.arrived_at

    def waits(self) -> dict[str, float]:
        """In seconds, by what it waited for."""
        progress = self.progress
        waited = (progress.granted_at or self.clock.now()) - self.arrived_at
        in_line = max(0.0, waited - progress.load_seconds - progress.restore_seconds)
        return {
            "queue": in_line + progress.held_seconds,
            "load": progress.load_seconds,
            "restore": progress.restore_seconds,
        }

    def _stages(self) -> Stages:
        now = self.clock.now()
        usage = self.result.usage
        granted_at = self.progress.granted_at or now
        prompt = (self.result.first_byte_at or now) - granted_at
        if usage and usage.prompt_seconds is not None:  # a whole reply has no first token to time
            prompt = min(prompt, usage.prompt_seconds)
        generation = max(0.0, now - granted_at - prompt - self.progress.held_seconds)
        total = now - self.arrived_at
        return Stages(**self.waits(), prompt=prompt, generation=generation, total=total)

    @property
    def _was_refused(self) -> bool:
        return self.result.status >= 400 or bool(self.result.message and not self.result.usage)

    def explanation(self) -> Explanation:
        """Why some of its prompt was evaluated again, if so."""
        progress = self.progress
        if self._was_refused:
            return Explanation(Reason())
        if progress.no_reuse_reason or progress.grant is None:
            return Explanation(Reason(progress.no_reuse_reason))
        return progress.grant.explanation()

    def describe(self) -> RequestRecord:
        progress = self.progress
        result = self.result
        usage = result.usage
        counts = usage or result.cut_counts
        speed = None
        if usage and usage.reply_seconds and usage.generated > 1:
            speed = usage.generated / usage.reply_seconds
        error = result.error
        if error is None and result.status >= 400:
            error = f"upstream_{result.status // 100}xx"
        reason = self.explanation().reason
        return RequestRecord(
            id=progress.number,
            model=self.model,
            key=self.key_name or None,
            node=progress.node,
            route=self.route,
            is_inference=self.is_inference,
            started=self.started,
            status=result.status,
            error=error,
            error_message=result.message,
            waited_for=max(progress.waited_for, key=progress.waited_for.__getitem__, default=""),
            slot=progress.slot,
            cache=None if self._was_refused else progress.cache,
            reason=str(reason),
            reason_detail=reason.detail,
            tokens_reused=counts.reused if counts else None,
            tokens_evaluated=counts.evaluated if counts else None,
            tokens_generated=counts.generated if counts else None,
            tokens_per_second=speed,
            seconds_saved=progress.saved_seconds,
            tokens_ahead=progress.tokens_ahead,
            seconds_loaded_ahead=progress.seconds_loaded_ahead,
            seconds=self._stages(),
        )


class OpenCalls:
    """The requests that are waiting or running, the oldest first."""

    def __init__(self) -> None:
        self._calls: dict[int, Call] = {}
        self._by_model: Counter[str] = Counter()
        self._inferences = 0
        self._numbers = itertools.count(1)
        self._most = descriptors.most_requests()

    def __iter__(self) -> Iterator[Call]:
        return iter(self._calls.values())

    def __len__(self) -> int:
        return len(self._calls)

    def get(self, number: int) -> Call | None:
        return self._calls.get(number)

    def count_for(self, model: str) -> int:
        return self._by_model[model]

    def check_concurrency(self, call: Call, config: Config) -> None:
        """Raises Refusal if the call would pass one of llama-swap's limits on concurrency."""
        model = config.models.get(call.model)
        if model and 0 < model.concurrency_limit <= self.count_for(model.id):
            message = f'"{model.id}" is at its concurrencyLimit of {model.concurrency_limit}.'
            raise Refusal("concurrency_limit", message, retry_after=1)
        most = config.global_concurrency_limit
        if call.is_inference and 0 < most <= self._inferences:
            message = f"swapper is at its globalConcurrencyLimit of {most}."
            raise Refusal("concurrency_limit", message, retry_after=1)

    def check_room(self, config: Config) -> None:
        """Raises Refusal if there are too many for one more."""
        most = config.limits.queued_requests
        if len(self) >= most:
            message = f"{most} requests are open already, which is limits.queuedRequests."
            raise Refusal("queue_full", message, retry_after=5)
        if len(self) >= self._most:
            message = (
                f"{len(self)} requests are open already, which is all that swapper's limit of "
                "open files allows. Raise it with `ulimit -n`, or LimitNOFILE under systemd."
            )
            raise Refusal("queue_full", message, retry_after=5)

    def add(self, call: Call) -> int:
        """Returns its number."""
        number = next(self._numbers)
        self._calls[number] = call
        self._by_model[call.model] += 1
        self._inferences += call.is_inference
        return number

    def remove(self, number: int) -> None:
        call = self._calls.pop(number)
        self._by_model[call.model] -= 1
        self._inferences -= call.is_inference
