"""Where a hybrid or sliding-window cache can go back to. Pure.

Such a cache can't be cut at any token. The server keeps checkpoints, and goes back to the last one
before a change. It doesn't tell where they are, so this follows its rules at their defaults. A
wrong guess costs time, and never changes an answer.

A restored sliding window goes back to the start of an edited message, where a live one may go back
just to the edit. If the server can't tell from the chat template where messages start, it goes back
up to a batch further.
"""

from collections.abc import Sequence

import msgspec

from swapper.cache.prompts import USER

BEFORE_THE_END = 4  # tokens
BATCH = 512  # tokens; another checkpoint lies so far before that one
MOST = 32
SPACING = 8192  # tokens between those that are kept of too many, and between earlier questions


class Checkpoint(msgspec.Struct, frozen=True, order=True, array_like=True):
    tokens: int
    place: int  # a prompt that shares this many bytes of the text can use it


Checkpoints = tuple[Checkpoint, ...]
START = Checkpoint(0, 0)


def last_within(checkpoints: Checkpoints, shared: int) -> Checkpoint:
    """The one that the server goes back to for a prompt that shares these bytes."""
    return max((found for found in checkpoints if found.place <= shared), default=START)


def last_before(checkpoints: Checkpoints, tokens: int) -> Checkpoint:
    """The one that the server goes back to for a prompt that shares these tokens."""
    return max((found for found in checkpoints if found.tokens <= tokens), default=START)


def after_prompt(before: Checkpoints, text: bytes, *, reused: int, tokens: int) -> Checkpoints:
    """A slot's checkpoints once it has evaluated a prompt, of whose tokens it has reused some."""
    kept = [found for found in before if found.tokens <= reused]
    base = max(kept, default=START)
    end = Checkpoint(tokens, len(text))
    made: list[Checkpoint] = []
    questions = _questions_in(text, base.place)
    for place in questions:
        question = Checkpoint(_tokens_at(place, base, end), place)
        previous = max([*kept, *made], default=None)
        is_apart = previous is None or question.tokens > previous.tokens + SPACING
        if question.tokens > reused and (is_apart or place == questions[-1]):
            made.append(question)
    return _thinned(kept, made + _near_end(base, end, reused))


def after_piece(before: Checkpoints, start: Checkpoint, end: Checkpoint) -> Checkpoints:
    """A slot's checkpoints once it has evaluated bare tokens from one point to another."""
    kept = [found for found in before if found.tokens <= start.tokens]
    return _thinned(kept, _near_end(start, end, start.tokens))


def has_lost_some(older: Checkpoints | None, newer: Checkpoints | None, shared: int) -> bool:
    """Whether the newer cache lacks a checkpoint of the older one in the text that they share."""
    kept = set(newer or ())
    reach = last_within(newer or (), shared)
    return any(found < reach and found not in kept for found in older or ())


def _questions_in(text: bytes, start: int) -> list[int]:
    """Where the user's messages begin."""
    places = []
    place = text.find(USER, start)
    while place >= 0:
        places.append(place)
        place = text.find(USER, place + 1)
    return places


def _tokens_at(place: int, base: Checkpoint, end: Checkpoint) -> int:
    share = (place - base.place) / max(1, end.place - base.place)
    return base.tokens + int(share * (end.tokens - base.tokens))


def _near_end(base: Checkpoint, end: Checkpoint, reused: int) -> list[Checkpoint]:
    last = Checkpoint(end.tokens - BEFORE_THE_END, end.place)
    bytes_per_token = (end.place - base.place) / max(1, end.tokens - base.tokens)
    # Tokens differ in length, so this one counts only for a prompt that is well past it.
    batch_before = Checkpoint(last.tokens - BATCH, end.place - int(0.75 * BATCH * bytes_per_token))
    return [found for found in (batch_before, last) if found.tokens >= max(1, reused)]


def _thinned(kept: Sequence[Checkpoint], made: Sequence[Checkpoint]) -> Checkpoints:
    if len(kept) + len(made) >= MOST:
        apart: list[Checkpoint] = []
        for found in kept:
            if not apart or found.tokens > apart[-1].tokens + SPACING:
                apart.append(found)
        kept = apart
    return tuple(sorted({*kept, *made})[-MOST:])
