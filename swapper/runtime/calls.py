"""The record of one client request. Each of its three parts has one writer."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from swapper.cache.conversations import Conversation, Usage
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.state import SlotRequest

LOAD = "load"  # the route of a call that only wants its model loaded


@dataclass
class Progress:
    """What the runtime has done for it, as `Requests` writes it."""

    number: int = 0
    phase: Literal["queued", "fetching", "slot", "running"] = "queued"
    node: str | None = None  # another node that has it
    granted_at: float | None = None
    load_seconds: float = 0.0
    restore_seconds: float = 0.0
    held_seconds: float = 0.0  # in the middle of its reply, after an overflow
    saved_seconds: float = 0.0
    waited_for: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    slot_request: SlotRequest | None = None
    grant: Grant | None = None
    no_reuse_reason: str = ""
    is_forgotten: bool = False  # nothing of it may be kept

    @property
    def slot(self) -> int | None:
        return self.grant.placement.slot.id if self.grant and self.grant.pinned else None

    @property
    def cache(self) -> str | None:
        return "miss" if self.no_reuse_reason else self.grant.cache if self.grant else None


@dataclass
class Result:
    """What its client was sent, as the end of that connection writes it."""

    status: int = 0
    error: str | None = None
    message: str = ""  # of the model's own error
    first_byte_at: float | None = None
    usage: Usage | None = None


@dataclass(frozen=True, eq=False)
class Call:
    model: str
    route: str
    owner: str = ""  # a digest of its API key
    conversation: Conversation | None = None
    ttl: float | None = None  # how long its model is to stay loaded afterwards
    key_name: str = ""
    is_admins: bool = False  # else it is told no path, and nothing of a server's output
    started: float = field(default_factory=time.time)
    arrived_at: float = field(default_factory=time.monotonic)
    progress: Progress = field(default_factory=Progress)
    result: Result = field(default_factory=Result)

    @property
    def tag(self) -> str:
        return (self.conversation and self.conversation.tag) or ""

    @property
    def is_running(self) -> bool:
        return self.progress.phase == "running"

    def waits(self) -> dict[str, float]:
        """In seconds, by what it waited for."""
        load, restore = self.progress.load_seconds, self.progress.restore_seconds
        waited = (self.progress.granted_at or time.monotonic()) - self.arrived_at
        return {
            "queue": max(0.0, waited - load - restore) + self.progress.held_seconds,
            "load": load,
            "restore": restore,
        }

    def describe(self) -> dict[str, Any]:
        """For events and status. It never holds any of the prompt."""
        now, progress, usage = time.monotonic(), self.progress, self.result.usage
        granted = progress.granted_at or now
        prompt = (self.result.first_byte_at or now) - granted
        if usage and usage.prompt_seconds is not None:  # a whole reply has no first token to time
            prompt = min(prompt, usage.prompt_seconds)
        speed = usage.generated / usage.reply_seconds if usage and usage.reply_seconds else None
        status, waited_for = self.result.status, progress.waited_for
        was_refused = status >= 400 or (self.result.message and not usage)
        reason = progress.no_reuse_reason or (progress.grant.reason if progress.grant else "")
        return {
            "id": progress.number,
            "model": self.model,
            "key": self.key_name or None,
            "node": progress.node,
            "route": self.route,
            "started": self.started,
            "status": status,
            "error": self.result.error
            or (f"upstream_{status // 100}xx" if status >= 400 else None),
            "error_message": self.result.message,
            "waited_for": max(waited_for, key=waited_for.__getitem__, default=""),
            "slot": progress.slot,
            "cache": None if was_refused else progress.cache,
            "reason": "" if was_refused else reason,
            "tokens_reused": usage and usage.reused,
            "tokens_evaluated": usage and usage.evaluated,
            "tokens_generated": usage and usage.generated,
            "tokens_per_second": speed if usage and usage.generated > 1 else None,
            "seconds_saved": progress.saved_seconds,
            "seconds": {
                **self.waits(),
                "prompt": prompt,
                "generation": max(0.0, now - granted - prompt - progress.held_seconds),
                "total": now - self.arrived_at,
            },
        }
