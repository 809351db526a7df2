"""Which token of a cache stands where in its text, without asking a server. Pure.

Every reply tells how many tokens its prompt had. A conversation's earlier prompts are prefixes of
its text, so their counts mark exact places in it, and only what lies between them is estimated.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import xxhash

from swapper.cache.prompts import MEDIA, MESSAGE, TOKENS_PER_MEDIA
from swapper.cache.transcripts import Transcript

MOST_KEPT = 4096
# Tokens by which reuse may end early with nothing amiss, as a template ends a prompt in its own way
# and a checkpoint lies a little before that end.
SLACK = 32
MESSAGE_WEIGHT = 16  # the bytes that a template's own tokens around a message are worth
BYTES_PER_TOKEN = 4


class Count(NamedTuple):
    prompt: int | None  # None if its reply was cut, and so gave no counts
    with_reply: int | None


class TokenCounts:
    """The tokens of one model's latest prompts. It keeps only hashes of their text."""

    def __init__(self) -> None:
        self._counts: dict[int, Count] = {}  # oldest first

    def note(self, owner: str, prompt: bytes, count: Count) -> None:
        hasher = xxhash.xxh3_64(owner.encode())
        hasher.update(prompt)
        self._counts.pop(hasher.intdigest(), None)
        self._counts[hasher.intdigest()] = count
        if len(self._counts) > MOST_KEPT:
            del self._counts[next(iter(self._counts))]

    def within(self, owner: str, text: bytes, ends: Sequence[int]) -> Iterator[tuple[int, Count]]:
        """The counts of the prompts that are this text up to one of these rising positions."""
        hasher = xxhash.xxh3_64(owner.encode())
        for start, end in pairwise([0, *ends]):
            hasher.update(memoryview(text)[start:end])
            if hasher.intdigest() in self._counts:
                yield end, self._counts[hasher.intdigest()]


def most_tokens(text: bytes) -> int:
    """An upper bound for a stretch of messages, as no tokenizer makes two tokens of a byte."""
    return len(text) + MESSAGE_WEIGHT * text.count(MESSAGE) + TOKENS_PER_MEDIA * text.count(MEDIA)


class Mark(NamedTuple):
    position: int
    tokens: int


@dataclass(frozen=True)
class Estimate:
    tokens: float
    doubt: float  # by which it may be off

    def is_above(self, tokens: int) -> bool:
        return tokens < self.tokens - self.doubt

    def is_below(self, tokens: int) -> bool:
        return tokens > self.tokens + self.doubt


class Ruler:
    """The tokens before each position of a text."""

    def __init__(self, transcript: Transcript, marks: Sequence[Mark], *, shown_from: int) -> None:
        """Reasoning before the position `shown_from` makes no tokens."""
        self._text = transcript.text
        self._marks = [Mark(0, 0)]
        for mark in sorted(marks):
            last = self._marks[-1]
            if mark.position > last.position and mark.tokens >= last.tokens:
                self._marks.append(mark)
        self._positions = [0]
        self._weights = [0]
        for part in transcript.parts:
            shown = part.content if part.start >= shown_from else part.without_reasoning
            weight = len(shown) + BYTES_PER_TOKEN * TOKENS_PER_MEDIA * shown.count(MEDIA)
            before = self._weights[-1] + MESSAGE_WEIGHT
            self._positions += [part.start, part.end]
            self._weights += [before, before + weight]
        self._marked_weights = [self._weight_at(mark.position) for mark in self._marks]
        self._marked_tokens = [mark.tokens for mark in self._marks]

    def at(self, position: int) -> Estimate:
        counts = self._marked_tokens
        tokens = _interpolated(self._weight_at(position), self._marked_weights, counts)
        after = bisect_right(counts, tokens)
        to_nearest = min(abs(tokens - count) for count in counts[after - 1 : after + 1])
        return Estimate(tokens, SLACK + to_nearest / 3)

    def least_at(self, position: int) -> int:
        """The tokens that are sure to stand before a position."""
        earlier = [mark.tokens for mark in self._marks if mark.position <= position]
        later = next((mark for mark in self._marks if mark.position > position), None)
        if later is None:
            return earlier[-1]
        return max(earlier[-1], later.tokens - most_tokens(self._text[position : later.position]))

    def position_of(self, tokens: int) -> tuple[int, bool]:
        """The place after so many tokens, and whether that is known and not only estimated."""
        nearest = min(self._marks, key=lambda mark: abs(mark.tokens - tokens))
        if abs(nearest.tokens - tokens) <= SLACK and nearest is not self._marks[-1]:
            return nearest.position, True
        weight = _interpolated(tokens, self._marked_tokens, self._marked_weights)
        return int(_interpolated(weight, self._weights, self._positions)), False

    def _weight_at(self, position: int) -> float:
        return _interpolated(position, self._positions, self._weights)


def _interpolated(given: float, among: Sequence[float], values: Sequence[float]) -> float:
    after = bisect_right(among, given)
    if after == len(among):
        return values[-1]
    share = (given - among[after - 1]) / (among[after] - among[after - 1])
    return values[after - 1] + share * (values[after] - values[after - 1])
