"""How the conversations of one model's callers come back, which tells if work ahead pays. Pure.

It keeps no text, only digests.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from typing import Any

from xxhash import xxh3_64_intdigest

from swapper.cache import next_turn
from swapper.cache.conversations import Usage
from swapper.cache.next_turn import SentBack
from swapper.cache.prompts import ASSISTANT, CONTENT, MESSAGE, REASONING

SOON = 30 * 60  # seconds
LEAST_GAIN = 24  # tokens that are worth evaluating ahead
REMEMBERED = 256  # conversations, and callers
RECENT = 8  # conversations of a caller, by which its next one is judged
LONGEST_REST = 30  # turns
_TOOL_RESULT = MESSAGE + b"tool" + CONTENT


@dataclass(frozen=True)
class Manner:
    """How a client has gone on after a turn."""

    is_steady: bool = True  # it left the history as it was
    sent_back: SentBack | None = None  # None until a turn has had reasoning
    retells_replies: bool = False  # so that the server evaluates them again, whatever they hold


@dataclass
class _Turn:
    """The last answered request of a conversation."""

    at: float
    messages: int
    tokens: int
    gist: int
    reasoning: list[int]  # its length, for each reply since the last question
    has_ended: bool
    has_come_back: bool = False
    manner: Manner | None = None
    ahead: range = range(0)  # the tokens that have been evaluated ahead, by their positions


@dataclass
class _Caller:
    manner: Manner = Manner()
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=RECENT))  # conversations
    wasted: int = 0  # turns in a row that made no use of the work, though they should have
    rest: int = 0  # turns for which it gets none because of that


class Returns:
    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str, str], _Turn] = OrderedDict()
        self._callers: OrderedDict[str, _Caller] = OrderedDict()

    def note_reply(
        self, owner: str, conversation: str, prompt: bytes, reply: bytes, usage: Usage, now: float
    ) -> int:
        """Returns how many of the tokens that were evaluated ahead the request has used."""
        caller = self._callers.pop(owner, None) or _Caller()
        before = self._turns.pop((owner, conversation), None)
        turn = _describe(prompt + reply, usage, now, has_ended=next_turn.ends_turn(reply))
        turn.has_come_back = _TOOL_RESULT in prompt[next_turn.start_of_replies(prompt) :]
        used = 0
        if before is None:
            caller.recent.append(conversation)
        else:
            turn.manner = before.manner
            is_later = turn.messages > before.messages
            turn.has_come_back |= now - before.at < SOON and (is_later or before.has_come_back)
            if before.has_ended and is_later:
                used = len(range(before.ahead.start, min(before.ahead.stop, usage.reused)))
                turn.manner = _learn(before, prompt, usage, before.manner or caller.manner)
                caller.manner = turn.manner
                _note_use(caller, len(before.ahead), used)
        _put(self._callers, owner, caller)
        _put(self._turns, (owner, conversation), turn)
        return used

    def note_ahead(self, owner: str, conversation: str, tokens: range) -> None:
        """These tokens of the conversation's next turn have been evaluated."""
        if turn := self._turns.get((owner, conversation)):
            turn.ahead = tokens

    def expected_manner(self, owner: str, conversation: str) -> Manner | None:
        """How the conversation's next turn is likely to come. None if no work ahead would pay."""
        caller = self._callers[owner]
        turn = self._turns[owner, conversation]
        manner = turn.manner or caller.manner
        others = [self._turns.get((owner, other)) for other in caller.recent]
        came_back = [bool(other and other.has_come_back) for other in others if other is not turn]
        is_usual = any(came_back) and 2 * sum(came_back) >= len(came_back)
        will_come_back = turn.has_come_back or is_usual
        return manner if will_come_back and manner.is_steady and not caller.rest else None


def _describe(text: bytes, usage: Usage, now: float, *, has_ended: bool) -> _Turn:
    return _Turn(
        at=now,
        messages=text.count(MESSAGE),
        tokens=usage.reused + usage.evaluated + usage.generated,
        gist=xxh3_64_intdigest(next_turn.gist(text)) if has_ended else 0,
        reasoning=_reasoning_lengths(text),
        has_ended=has_ended,
    )


def _reasoning_lengths(text: bytes) -> list[int]:
    """Of each reply to the text's last question."""
    replies = text[next_turn.start_of_replies(text) :].split(ASSISTANT)[1:]
    return [reply.find(REASONING, 1) * reply.startswith(REASONING) for reply in replies]


def _learn(before: _Turn, prompt: bytes, usage: Usage, known: Manner) -> Manner:
    """What a prompt shows of its client, by how it tells the turn that had ended before it."""
    retold = prompt[: next_turn.end_of_messages(prompt, before.messages)]
    if xxh3_64_intdigest(next_turn.gist(retold)) != before.gist:
        return replace(known, is_steady=False)
    manner = replace(known, is_steady=True)
    if any(before.reasoning):
        return replace(manner, sent_back=_sent_back(before.reasoning, _reasoning_lengths(retold)))
    if before.ahead:
        return manner
    return replace(manner, retells_replies=0 < usage.reused < before.tokens - LEAST_GAIN)


def _sent_back(said: list[int], retold: list[int]) -> SentBack:
    if not any(retold):
        return "none"
    return "only the tool calls'" if said[-1] and not retold[-1] else "all"


def _note_use(caller: _Caller, evaluated: int, used: int) -> None:
    if not evaluated:
        caller.rest = max(0, caller.rest - 1)
    elif 2 * used >= evaluated:
        caller.wasted = 0
    else:
        caller.wasted += 1
        caller.rest = min(2**caller.wasted - 2, LONGEST_REST)


def _put(latest: OrderedDict[Any, Any], key: object, value: object) -> None:
    latest[key] = value
    if len(latest) > REMEMBERED:
        latest.popitem(last=False)
