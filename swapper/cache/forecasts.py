"""Asking a server's chat template how a conversation's next turn will begin."""

from dataclasses import dataclass

from swapper.cache import next_turn
from swapper.cache.conversations import Conversation, Usage
from swapper.cache.next_turn import Said, SentBack
from swapper.cache.prompts import REASONING, shared_length
from swapper.cache.records import Scope
from swapper.cache.returns import Manner
from swapper.cache.slots.ahead import Forecast
from swapper.engines.capabilities import Fields, Slots


@dataclass(frozen=True)
class EndedTurn:
    """A request whose reply has left the word to its user."""

    scope: Scope
    conversation: str
    asks: Conversation
    reply: bytes
    usage: Usage
    manner: Manner
    at: float
    begun_at: float  # as in `Record`


async def forecast(turn: EndedTurn, server: Slots, allowed: frozenset[int]) -> Forecast | None:
    """None if the turn's own cache will serve the next one. Raises EngineError."""
    assert turn.asks.as_chat
    request = turn.asks.as_chat()
    said = Said.in_reply(turn.reply)
    text = turn.asks.prompt.text + turn.reply
    sent_back = turn.manner.sent_back or next_turn.guess_sent_back(turn.asks.prompt.text)
    answered = await server.layout(request)
    with_reasoning = await _lay_out(server, request, said, "all")
    later = with_reasoning
    if sent_back != "all" and REASONING in text:
        later = await _lay_out(server, request, said, sent_back)
    if not later or (_repeats(later, answered, said) and not turn.manner.retells_replies):
        return None

    before = await server.tokens({"prompt": answered})
    if len(before) != turn.usage.reused + turn.usage.evaluated:
        return None  # the server has laid the request out in some other way
    tokens = await server.tokens({"prompt": later})
    pairs = enumerate(zip(before, tokens, strict=False))
    # The template only adds to the text, so no more of that has changed than of its prompt.
    changed = len(answered.encode()) - shared_length(answered.encode(), later.encode())
    return Forecast(
        scope=turn.scope,
        conversation=turn.conversation,
        text=text,
        allowed=allowed,
        tokens=tokens,
        fork=next((place for place, (old, new) in pairs if old != new), len(before)),
        fork_place=max(0, len(turn.asks.prompt.text) - changed),
        lacks_reasoning=later != with_reasoning,
    )


async def _lay_out(server: Slots, request: Fields, said: Said, sent_back: SentBack) -> str:
    """The next turn's prompt, up to its question. A last space may join that question's word."""
    whole = await server.layout(next_turn.as_next_turn(request, said, sent_back))
    return whole.rpartition(next_turn.NEXT_QUESTION)[0].rstrip(" ")


def _repeats(later: str, answered: str, said: Said) -> bool:
    """Whether the next prompt begins with the last one and with all of its reply."""
    rest = later[len(answered) :]
    has_reply = said.reasoning.strip() in rest and said.content.strip() in rest
    return later.startswith(answered) and has_reply
