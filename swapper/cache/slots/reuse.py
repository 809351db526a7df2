"""Where the server's reuse of a cache really ended, and why it ended there. Pure.

The text tells what the client has changed. Where the server has reused clearly fewer tokens than
stand before that change, the cause lies with the chat template or with the server's checkpoints.
"""

from dataclasses import dataclass
from functools import cached_property

from swapper.cache.changes import Change, changes
from swapper.cache.conversations import Usage
from swapper.cache.prompts import REASONING, shared_length
from swapper.cache.records import Record
from swapper.cache.token_counts import SLACK, Mark, Ruler, TokenCounts, most_tokens
from swapper.cache.transcripts import Message, Transcript

UNUSED = "the server could not use the cache that it was given"
DROPS_REASONING = "the chat template drops the reasoning of earlier turns"
SAME_MESSAGES_DIFFER = "the chat template lays out the same messages differently"
LITTLE_TO_REUSE = "this model has no snapshots, and the server had little to reuse"


@dataclass(frozen=True)
class Habits:
    """What is known of how a server reuses its caches."""

    # To go back, as a hybrid or a sliding-window model does. None if that is not known.
    needs_checkpoints: bool | None = False
    drops_reasoning: bool = False  # its chat template does, from the turns before the last
    chooses_cache: bool = False  # so that it may have had another than swapper supposes

    @property
    def may_need_checkpoints(self) -> bool:
        return self.needs_checkpoints is not False


def holds_its_text(record: Record) -> bool:
    """Whether a cache's tokens reach to the end of its text."""
    return not record.rewound


@dataclass(frozen=True)
class Finding:
    cause: str = ""
    change: Change | None = None  # the place, if the cause has one
    lack: str = ""  # of a checkpoint or of work ahead at that place, in words

    @property
    def words(self) -> str:
        return f"{self.cause}, and {self.lack}" if self.lack else self.cause


@dataclass(frozen=True)
class Reuse:
    """A prompt, and the cache that it was given."""

    record: Record
    prompt: Transcript
    usage: Usage | None  # None until the reply has told it
    habits: Habits
    counts: TokenCounts

    @cached_property
    def cached(self) -> Transcript:
        return Transcript.of(self.record.text)

    def explain(self) -> Finding:
        change = self._first_change_that_counts()
        named = Finding(change.cause, change) if change else Finding()
        if self.usage is None:
            return named
        reused = self.usage.reused
        if not self._ruler.at(len(self.record.text)).is_above(reused):
            return named if change and not change.is_of_reasoning else Finding()
        end = change.cached_at if change else self._end_of_shared_text
        if self._has_laid_out_last_turn_anew(reused, change, end):
            return self._earlier_turns(reused)
        if not self._falls_short(reused, change, end):
            return named
        if self.habits.chooses_cache:
            return Finding(LITTLE_TO_REUSE)
        goes_back = change is not None or end < len(self.record.text)
        if goes_back and self.habits.may_need_checkpoints:
            return self._no_checkpoint(reused, change)
        if not reused:
            return Finding(UNUSED, change)
        return self._same_text_differs(reused)

    # Places

    @cached_property
    def _end_of_shared_text(self) -> int:
        """Where the prompt ends in the cache's text, if nothing but unseen reasoning differs."""
        count = len(self.prompt.messages)
        if count > len(self.cached.messages):
            return len(self.record.text)
        last = self.cached.messages[count - 1]
        return last.start + shared_length(last.content, self.prompt.messages[-1].content)

    @cached_property
    def _turn(self) -> Message | None:
        """The first reply of the cache's last turn, if the user has spoken again since."""
        turn = self.cached.last_turn
        later = self.prompt.messages[len(self.cached.messages) :]
        return turn[0] if turn and any(message.role == "user" for message in later) else None

    @cached_property
    def _ruler(self) -> Ruler:
        turn = self.cached.last_turn
        shown_from = turn[0].start if turn and self.habits.drops_reasoning else 0
        return Ruler(self.cached, self._marks(), shown_from=shown_from)

    def _marks(self) -> list[Mark]:
        record = self.record
        starts = {message.start for message in self.cached.messages if message.role == "assistant"}
        ends = sorted({*starts, record.prompt_end})
        counts = dict(self.counts.within(record.scope.owner, record.text, ends))
        latest = counts.get(record.prompt_end)
        was_cut = latest is not None and latest.with_reply is None
        is_as_answered = record.rewound or (
            latest is not None and abs((latest.with_reply or 0) - record.tokens) <= 1
        )
        unsure = self._after_reasoning(spares_last_turn=is_as_answered)
        marks = [
            Mark(position, count.prompt)
            for position, count in counts.items()
            if count.prompt is not None and position not in unsure
        ]
        if holds_its_text(record) and not was_cut:
            possible = [mark for mark in marks if mark.tokens <= record.tokens]
            return [*possible, Mark(len(record.text), record.tokens)]
        # The record's own count is not that of its text, so go by what the prompt had before it.
        assert self.usage
        shared = shared_length(record.text, self.prompt.text)
        total = self.usage.reused + self.usage.evaluated
        return [*marks, Mark(shared, total - most_tokens(self.prompt.text[shared:]))]

    def _after_reasoning(self, *, spares_last_turn: bool) -> set[int]:
        """The starts of replies whose prompts counted reasoning that may since have gone."""
        turn = self.cached.last_turn
        found = set()
        has_reasoning = False
        for message in self.cached.messages:
            if spares_last_turn and turn and message is turn[0]:
                break
            if has_reasoning:
                found.add(message.start)
            has_reasoning = message.role != "user" and (has_reasoning or bool(message.reasoning))
        return found

    # Judging

    def _first_change_that_counts(self) -> Change | None:
        found = changes(self.cached, self.prompt)
        return next((change for change in found if not self._is_unseen(change)), None)

    def _is_unseen(self, change: Change) -> bool:
        """Whether it is of reasoning that the chat template did not show in the first place."""
        if not change.is_of_reasoning:
            return False
        turn = self.cached.last_turn
        if turn and change.cached_at >= turn[0].start:
            return False
        if self.habits.drops_reasoning:
            return True
        return self.usage is not None and (
            self._ruler.at(change.cached_at).is_below(self.usage.reused)
        )

    @cached_property
    def _drops_reasoning_now(self) -> bool:
        has_reasoning = self._turn is not None and REASONING in self.record.text[self._turn.start :]
        return has_reasoning and self.habits.drops_reasoning

    def _has_laid_out_last_turn_anew(self, reused: int, change: Change | None, end: int) -> bool:
        if self._turn is None or end < self._turn.start:
            return False
        start = self._ruler.at(self._turn.start)
        if start.is_below(reused):  # a part of it may have been evaluated in its new form
            return self._drops_reasoning_now and self._ruler.at(end).is_above(reused)
        if start.is_above(reused):
            return self._drops_reasoning_now and bool(self.habits.needs_checkpoints)
        if self._drops_reasoning_now:
            return True
        # A checkpoint lies at a prompt's end, so only a change before that could lack one.
        may_lack_checkpoint = self.habits.may_need_checkpoints and end < self.record.prompt_end
        is_first_reply = self._turn is self.cached.messages[-1]
        if is_first_reply and not self._turn.reasoning:
            return False
        return not may_lack_checkpoint and self._ruler.at(end).is_above(reused)

    def _falls_short(self, reused: int, change: Change | None, end: int) -> bool:
        if not self._ruler.at(end).is_above(reused):
            return False
        if change is None or self.habits.may_need_checkpoints:
            return True
        # Templates put the system prompt and the tools in either order, with words of their own.
        is_in_head = change.part.number in (None, 1)
        return not is_in_head and reused < self._ruler.least_at(end) - SLACK

    # Wording

    def _earlier_turns(self, reused: int) -> Finding:
        assert self._turn
        cause = "the chat template lays out earlier turns differently"
        if self._drops_reasoning_now:
            cause = DROPS_REASONING
        cause += f", from message {self._turn.number} on"
        lack = ""
        if self._ruler.at(self._turn.start).is_above(reused):
            lack = self._lack_of_checkpoint(reused)
        return self._finding_at(cause, self._turn.start, lack)

    def _no_checkpoint(self, reused: int, change: Change | None) -> Finding:
        lack = self._lack_of_checkpoint(reused)
        if change:
            return Finding(change.cause, change, lack)
        end = self._end_of_shared_text
        return self._finding_at(f"the prompt goes back to {self._name_of(end)}", end, lack)

    def _lack_of_checkpoint(self, reused: int) -> str:
        lack = "the model had no checkpoint there"
        if self.habits.needs_checkpoints is None:
            lack = "the server could not go on from there"
        if reused <= SLACK:
            return f"{lack}, so it went back to the start"
        return f"{lack}, so it went back to {self._place_after(reused)}"

    def _same_text_differs(self, reused: int) -> Finding:
        position, _ = self._ruler.position_of(reused)
        if position >= self.record.prompt_end:
            cause = "the last reply is read back as other tokens than the model wrote"
        elif self.cached.is_chat:
            cause = SAME_MESSAGES_DIFFER
            cause += f", from {self._place_after(reused)} on"
        else:
            cause = f"the same text makes other tokens, from {self._place_after(reused)} on"
        return self._finding_at(cause, position)

    def _place_after(self, tokens: int) -> str:
        position, is_known = self._ruler.position_of(tokens)
        return self._name_of(position) if is_known else f"about {self._name_of(position)}"

    def _name_of(self, position: int) -> str:
        part = self.cached.part_at(position)
        if part is self.cached.tools:
            return "the tool definitions"
        if part.number is None:
            return f"byte {max(0, position - part.start)}"
        return f"message {part.number}"

    def _finding_at(self, cause: str, position: int, lack: str = "") -> Finding:
        """A finding at a place of the cache's text, up to which the messages are the same."""
        old = self.cached.part_at(position)
        parts = self.prompt.parts
        new = next((part for part in parts if part.number == old.number), parts[-1])
        offset = max(0, min(position - old.start, shared_length(old.content, new.content)))
        return Finding(cause, Change(cause, new, old.start + offset, new.start + offset), lack)
