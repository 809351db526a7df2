"""Putting together why a request's prompt was evaluated again. Pure.

The facts are gathered when the request gets its slot. They are weighed only once somebody asks,
which is after its reply, so that no token waits for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from swapper.cache.changes import changes, difference_of, likeness
from swapper.cache.conversations import Conversation, Usage
from swapper.cache.prompts import shared_length
from swapper.cache.reasons import Explanation, Reason
from swapper.cache.records import Record, ToForget
from swapper.cache.slots.obstacles import Cause, Obstacle
from swapper.cache.slots.reuse import Finding, Habits, Reuse, holds_its_text
from swapper.cache.slots.reuse_ahead import explain_ahead
from swapper.cache.token_counts import SLACK, TokenCounts, most_tokens
from swapper.cache.transcripts import Transcript

LEAST_LIKENESS = 32  # bytes that two prompts must have in common to be taken for one conversation


@dataclass(frozen=True)
class Inquiry:
    asks: Conversation
    has_key: bool
    given: Record | None = None  # the cache that was put in its slot
    obstacle: Obstacle | None = None
    others: Sequence[Record] = ()  # caches of its scope, one of which it may have been before
    habits: Habits = field(default_factory=Habits)
    counts: TokenCounts = field(default_factory=TokenCounts)
    usage: Usage | None = None

    def without(self, to_forget: ToForget) -> "Inquiry":
        """The inquiry without the other conversations that are being forgotten."""
        kept = [record for record in self.others if not to_forget.covers_record(record)]
        return replace(self, others=kept)

    def explain(self) -> Explanation:
        if self._has_reused_all():
            return Explanation(Reason())
        prompt = Transcript.of(self.asks.prompt.text)
        if self.obstacle and self._was_hindered_by(self.obstacle):
            return _passed_over(self.obstacle, prompt)
        found = Finding()
        if self.given and self.given.ahead:
            found = explain_ahead(self.given, prompt, self.usage, self.habits, self.counts)
        elif self.given:
            found = Reuse(self.given, prompt, self.usage, self.habits, self.counts).explain()
        former = self._former_self(prompt)
        if former:
            change = next(changes(Transcript.of(former.text), prompt), None)
            if change:
                return _quoting(Finding(change.cause, change, found.lack), former, prompt)
        if self.given:
            return _quoting(found, self.given, prompt)
        if self.has_key:
            return Explanation(Reason("no earlier prompt with this API key starts the same way"))
        return Explanation(Reason("no earlier prompt starts the same way"))

    def _has_reused_all(self) -> bool:
        """Whether it is the usual request, which goes on from its cache. This is quick to tell."""
        given = self.given
        if given is None or not holds_its_text(given) or self.obstacle or self.others:
            return False
        if given.ahead and not given.is_all_ahead:
            return False
        if self.usage and self.usage.reused < given.tokens - SLACK:
            return False
        return self.asks.prompt.text.startswith(given.text)

    def _was_hindered_by(self, obstacle: Obstacle) -> bool:
        """A cache with less of the text may have had as many of the tokens."""
        prompt = self.asks.prompt
        if self.given is None or self.usage is None:
            return True
        if shared_length(self.given.text, prompt.text) < prompt.opening_end:
            return True
        return self.usage.evaluated > most_tokens(prompt.text[obstacle.shared :]) + SLACK

    def _former_self(self, prompt: Transcript) -> Record | None:
        """The cache that is most like the prompt, if that is not the one that it was given."""
        best = None
        most = LEAST_LIKENESS
        if self.given:
            most = likeness(Transcript.of(self.given.text), prompt) + LEAST_LIKENESS
        for record in self.others:
            if self.asks.session and record.session == self.asks.session:
                return record
            alike = likeness(Transcript.of(record.text), prompt)
            is_kin = 2 * alike >= min(len(record.text), len(prompt.text))
            if is_kin and alike > most:
                best = record
                most = alike
        return best


def _passed_over(obstacle: Obstacle, prompt: Transcript) -> Explanation:
    if obstacle.cause is not Cause.NO_WAY_BACK:
        return Explanation(Reason(obstacle.cause.value))
    change = next(changes(Transcript.of(obstacle.record.text), prompt), None)
    what = change.cause if change else "the prompt goes back to an earlier place"
    return _quoting(Finding(f"{what}, and {obstacle.cause}", change), obstacle.record, prompt)


def _quoting(finding: Finding, record: Record, prompt: Transcript) -> Explanation:
    reason = Reason(finding.words)
    if finding.change is None:
        return Explanation(reason)
    difference = difference_of(finding.change, record.text, prompt.text)
    return Explanation(reason, difference, record.without_text())
