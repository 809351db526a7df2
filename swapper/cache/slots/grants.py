"""A slot as it was given to one request, what is in it afterwards, and what it was worth. Pure."""

from dataclasses import dataclass, field, replace

from swapper.cache.conversations import Outcome
from swapper.cache.reasons import Explanation, Reason
from swapper.cache.records import LastTurn, Record, ToForget
from swapper.cache.slots.inquiry import Inquiry
from swapper.cache.slots.placement import CacheUse, Placement
from swapper.cache.slots.reuse import LITTLE_TO_REUSE, UNUSED
from swapper.cache.slots.state import Cached, Contents, InRamCache, Slot, SlotRequest
from swapper.cache.stats import CacheStats
from swapper.cache.token_counts import SLACK, Count

SHORTEST_TIMED_PROMPT = 16  # tokens; shorter ones say more about overhead than about speed


@dataclass(eq=False)
class Grant:
    request: SlotRequest
    placement: Placement
    pinned: bool  # else the server chooses, and the placement is only a guess
    placed_at: float
    uses_ram_cache: bool = False  # which an older server does only if the request names no slot
    has_left: bool = False
    is_forgotten: bool = False
    # `begin` fills in the rest.
    conversation: str = ""
    begun_at: float = 0  # as in `Record`
    cache: CacheUse | None = None
    reason: Reason = field(default_factory=Reason)  # if it is known without an inquiry
    has_failed_restore: bool = False  # then `reason` says why
    use_cache: bool = True
    seconds: float = 0.0  # that its saves and its restore took
    inquiry: Inquiry | None = None  # into its reuse, where swapper knows its cache
    may_quote: bool = True  # until its conversation, or the cache that it got, is forgotten
    _explained: tuple[Inquiry, Explanation] | None = None

    @property
    def held(self) -> list[Slot]:
        return [self.placement.slot, *self.placement.borrowed]

    @property
    def overtakes(self) -> str:
        """The conversation whose cache it carries on, though it may have branched off from it."""
        match = self.placement.match
        return match.record.conversation if match and match.own else self.conversation

    def begin(self, miss: Reason, now: float) -> None:
        """Complete the grant for a prepared slot. `miss` says why it lacks the planned cache."""
        plan = self.placement
        self.seconds = now - self.placed_at
        self.conversation = self.request.new_id
        self.begun_at = self.request.started
        if plan.continues:
            self.conversation = plan.continues.conversation
            self.begun_at = plan.continues.begun_at
        if self.pinned:
            self.use_cache = not plan.slot.may_hold_other_than(self.request.scope)
            self.has_failed_restore = bool(miss) and plan.cache != "miss"
            if self.has_failed_restore:
                self.cache = "miss"
                self.reason = miss
            else:
                self.cache = plan.cache
            if not self.request.asks.use_cache:
                self.reason = Reason("the request set cache_prompt to false")

    def explanation(self) -> Explanation:
        """Why some of the prompt is evaluated again, if so. The reply's counts may correct it."""
        if self.reason or self.inquiry is None:
            return Explanation(self.reason)
        if self._explained is None or self._explained[0] is not self.inquiry:
            self._explained = self.inquiry, self.inquiry.explain()
        found = self._explained[1]
        if self.cache == "miss" and not found.reason:
            return Explanation(Reason(UNUSED if self.pinned else LITTLE_TO_REUSE))
        return found if self.may_quote else Explanation(found.reason)

    def stop_quoting(self, to_forget: ToForget) -> None:
        """Its explanation is to hold no text of the conversations that are being forgotten."""
        plan = self.placement
        used = [found.record for found in (plan.match, plan.obstacle) if found]
        owner = self.request.scope.owner
        is_own = to_forget.covers(
            owner, self.conversation, self.request.asks.session, self.begun_at
        )
        if is_own or any(map(to_forget.covers_record, used)):
            self.may_quote = False
        if self.inquiry:
            self.inquiry = self.inquiry.without(to_forget)
            self._explained = None

    def contents_after(self, outcome: Outcome, context: int, *, keep_request: bool) -> Contents:
        slot = self.placement.slot
        asks = self.request.asks
        usage = outcome.usage
        may_not_have_begun = outcome.end != "answered" and not outcome.reply
        if may_not_have_begun and not self.use_cache:
            return "unknown"  # another scope's cache may still be there
        if outcome.end == "broken":  # most such errors come before the slot is touched
            before = slot.contents if may_not_have_begun else None
            return replace(before, is_saved=False) if isinstance(before, Cached) else "unknown"
        if may_not_have_begun and slot.record and slot.record.rewound:
            return "unknown"  # to be rewound again, it would have to be evaluated in full
        counted = None
        if usage:
            counted = usage.reused + usage.evaluated + usage.generated
        record = Record(
            scope=self.request.scope,
            text=asks.prompt.text + outcome.reply,
            prompt_end=len(asks.prompt.text),
            tokens=min(slot.reserved.expected if counted is None else counted, context),
            conversation=self.conversation,
            session=asks.session,
            hint=asks.hint,
            transient=asks.transient,
            begun_at=self.begun_at,
            last_turn=LastTurn(self.request.model, self.request.started, counted),
        )
        return Cached(record, request=asks.source if keep_request else None, is_counted=bool(usage))

    def record_reuse(self, outcome: Outcome, stats: CacheStats) -> None:
        """Learn from the reply's token counts what the cache was really worth."""
        usage = outcome.usage
        self._note_count(outcome, stats)
        if usage is None:
            return
        if self.inquiry:
            self.inquiry = replace(self.inquiry, usage=usage)
        stats.reply_lengths.append(usage.generated)
        if usage.prompt_seconds and usage.evaluated >= SHORTEST_TIMED_PROMPT:
            stats.evaluating.add(usage.evaluated, usage.prompt_seconds)
        match = self.placement.match
        if not self.pinned:
            self.cache = "slot" if usage.reused > usage.evaluated else "miss"
            if self.cache == "miss" and not (self.inquiry and usage.reused > SLACK):
                self.reason = Reason(LITTLE_TO_REUSE)
        elif match and self.cache != "miss" and outcome.could_reuse:
            expected = min(match.record.tokens_in(match.shared), usage.reused + usage.evaluated)
            useless = usage.reused < expected // 10
            if useless:
                self.cache = "miss"
            # After an edit, a hybrid may have no checkpoint to go back to, restored or not.
            is_next_turn = match.shared >= match.record.prompt_end
            was_restored = (
                not isinstance(match.source, InRamCache) and self.placement.cache == "restored"
            )
            if was_restored and is_next_turn:
                stats.note_restore(useless, rewound=match.record.rewound)

    def _note_count(self, outcome: Outcome, stats: CacheStats) -> None:
        usage = outcome.usage
        count = Count(None, None)
        if usage:
            prompt = usage.reused + usage.evaluated
            count = Count(prompt, prompt + usage.generated)
        if usage or outcome.end == "abandoned":
            stats.token_counts.note(self.request.scope.owner, self.request.asks.prompt.text, count)
