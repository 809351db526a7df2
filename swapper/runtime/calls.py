"""One client request, from its arrival to the record that is kept of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from swapper.cache.conversations import Conversation, Usage
from swapper.cache.slots.placement import CacheUse
from swapper.cache.slots.state import SlotRequest
from swapper.errors import Refusal


@dataclass(eq=False)
class Call:
    model: str
    route: str
    owner: str = ""  # a digest of its API key
    conversation: Conversation | None = None
    size: int = 0
    interrupt: Callable[[Refusal], None] = lambda refusal: None

    number: int = 0
    phase: Literal["queued", "slot", "running"] = "queued"
    waits_for: str = ""  # while it waits for a slot
    slot_request: SlotRequest | None = None
    alone: bool = False
    node: str | None = None  # another node that has it, or "" while one is being chosen

    started: float = field(default_factory=time.time)
    arrived_at: float = field(default_factory=time.monotonic)
    granted_at: float | None = None
    first_byte_at: float | None = None
    load_seconds: float = 0.0
    restore_seconds: float = 0.0

    conversation_id: str | None = None
    is_forgotten: bool = False  # nothing of it may be kept
    slot: int | None = None
    cache: CacheUse | None = None
    reason: str = ""
    saved_seconds: float = 0.0
    usage: Usage | None = None
    status: int = 0
    error: str | None = None

    @property
    def tag(self) -> str:
        return (self.conversation and self.conversation.tag) or ""

    @property
    def queue_seconds(self) -> float:
        waited = (self.granted_at or time.monotonic()) - self.arrived_at
        return max(0.0, waited - self.load_seconds - self.restore_seconds)

    def describe(self) -> dict[str, Any]:
        """For events and status. It never holds any of the prompt."""
        now, usage = time.monotonic(), self.usage
        granted = self.granted_at or now
        prompt = (self.first_byte_at or now) - granted
        if usage and usage.prompt_seconds is not None:  # a whole reply has no first token to time
            prompt = min(prompt, usage.prompt_seconds)
        speed = usage.generated / usage.reply_seconds if usage and usage.reply_seconds else None
        return {
            "id": self.number,
            "model": self.model,
            "node": self.node or None,
            "route": self.route,
            "started": self.started,
            "status": self.status,
            "error": self.error,
            "slot": self.slot,
            "cache": self.cache,
            "reason": self.reason,
            "tokens_reused": usage and usage.reused,
            "tokens_evaluated": usage and usage.evaluated,
            "tokens_generated": usage and usage.generated,
            "tokens_per_second": speed if usage and usage.generated > 1 else None,
            "seconds_saved": self.saved_seconds,
            "seconds": {
                "queue": self.queue_seconds,
                "load": self.load_seconds,
                "restore": self.restore_seconds,
                "prompt": prompt,
                "generation": now - granted - prompt,
                "total": now - self.arrived_at,
            },
        }
