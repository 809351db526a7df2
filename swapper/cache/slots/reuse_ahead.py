"""Why a prompt got less than it could have of a cache that was evaluated ahead. Pure.

Such a cache has the text of the turn that was answered, and the tokens of the turn that is to come.
The two agree only up to the replies to the last question.
"""

from msgspec.structs import replace

from swapper.cache import next_turn
from swapper.cache.changes import Change
from swapper.cache.conversations import Usage
from swapper.cache.prompts import ASSISTANT, MESSAGE, shared_length
from swapper.cache.records import Record
from swapper.cache.slots.reuse import DROPS_REASONING, SAME_MESSAGES_DIFFER, Finding, Habits, Reuse
from swapper.cache.token_counts import SLACK, TokenCounts
from swapper.cache.transcripts import Transcript


def explain_ahead(
    record: Record, prompt: Transcript, usage: Usage | None, habits: Habits, counts: TokenCounts
) -> Finding:
    if is_next_turn(record, prompt.text):
        return _next_turn(record, usage, habits)
    assert record.ahead
    replies = next_turn.start_of_replies(record.text)
    end = replies + len(ASSISTANT)
    if shared_length(record.text, prompt.text) > end + SLACK:
        cause = "its cache had been evaluated ahead for another next turn"
        return _at_replies(record, cause)
    tokens = min(record.tokens, record.ahead.fork)
    asked = replace(record, text=record.text[:end], prompt_end=end, tokens=tokens, ahead=None)
    return Reuse(asked, prompt, usage, habits, counts).explain()


def is_next_turn(record: Record, prompt: bytes) -> bool:
    """Whether it is the turn that was expected. Its match then has the prompt's own words."""
    return record.prompt_end == len(record.text) and prompt.startswith(record.text + MESSAGE)


def _next_turn(record: Record, usage: Usage | None, habits: Habits) -> Finding:
    ahead = record.ahead
    assert ahead
    if usage and usage.reused < record.tokens - SLACK:
        if usage.reused < ahead.fork - SLACK and not habits.may_need_checkpoints:
            return Finding(SAME_MESSAGES_DIFFER)
        cause = "the last turn came back in another form than was evaluated ahead"
        return _at_replies(record, cause)
    if record.tokens >= ahead.tokens - SLACK:
        return Finding()
    cause = "the last turn is laid out differently now"
    if ahead.lacks_reasoning:
        cause = "the client leaves out the reasoning of earlier turns"
    elif habits.drops_reasoning and any(m.reasoning for m in Transcript.of(record.text).last_turn):
        cause = DROPS_REASONING
    return _at_replies(record, cause, lack="only a part had been evaluated ahead")


def _at_replies(record: Record, cause: str, lack: str = "") -> Finding:
    """A finding at the first reply to the last question."""
    cached = Transcript.of(record.text)
    first = cached.last_turn[0] if cached.last_turn else cached.messages[-1]
    cause += f", from message {first.number} on"
    return Finding(cause, Change(cause, first, first.start, first.start), lack)
