"""Which conversation a request belongs to, for listing and forgetting it. Pure.

Placement asks only which cache serves a prompt best, and that may be another chat's.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from swapper.cache.prompts import ASSISTANT, shared_length
from swapper.cache.records import Record, is_continued
from swapper.cache.slots.state import SlotRequest

TELLING_LENGTH = 32  # bytes by which a reply is known again


@dataclass(frozen=True)
class Continued:
    """A conversation that a request goes on with."""

    conversation: str
    begun_at: float  # as in `Record`


def continued_by(request: SlotRequest, cached: Iterable[Record]) -> Continued | None:
    """The request's conversation, or None if it begins one. Each is judged by its latest turn."""
    own = (record for record in cached if record.scope.owner == request.scope.owner)
    latest = {record.conversation: record for record in sorted(own, key=_asked_at)}
    text = request.asks.prompt.text
    shared = {name: shared_length(record.text, text) for name, record in latest.items()}

    def likeness(record: Record) -> tuple[bool, int, bool, float]:
        is_own_model = not _is_anothers(record, request)
        return bool(record.session), shared[record.conversation], is_own_model, _asked_at(record)

    fitting = (record for name, record in latest.items() if _fits(record, request, shared[name]))
    found = max(fitting, key=likeness, default=None)
    return Continued(found.conversation, found.begun_at) if found else None


def _fits(record: Record, request: SlotRequest, shared: int) -> bool:
    asks = request.asks
    text = asks.prompt.text
    has_more_turns = text.count(ASSISTANT) > record.text.count(ASSISTANT, 0, record.prompt_end)
    if _is_anothers(record, request) and not has_more_turns:
        return False  # two models are asked the same, and each has its own conversation
    if record.session:
        return record.session == asks.session
    if asks.transient and record.transient:
        return True
    if shared < asks.prompt.opening_end:
        return False
    reply_end = record.text[record.prompt_end :].strip()[-TELLING_LENGTH:]
    if has_more_turns and reply_end in text:  # though its client may have rewritten the question
        return True
    is_repeated = shared >= len(text) == record.prompt_end
    # Many chats open alike, but two with the same second question are one that was edited.
    is_edited = text.count(ASSISTANT, 0, shared) > 1
    return is_repeated or is_edited or is_continued(record, text, shared)


def _is_anothers(record: Record, request: SlotRequest) -> bool:
    """Whether another model answered it. Those with one command share their snapshots."""
    turn = record.last_turn
    return turn is not None and turn.model != request.model and turn.model in request.all_models


def _asked_at(record: Record) -> float:
    return record.last_turn.at if record.last_turn else 0
