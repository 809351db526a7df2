"""llama-server's limits on the texts that it embeds or ranks, and their tokens."""

import re
from collections.abc import Sequence
from typing import Any

from swapper.engines.llama.server.client import LlamaClient
from swapper.engines.texts import PoolTurns, TooLong

_PAST_BATCH = re.compile(r"input \((\d+) tokens\) is too large to process.*size: (\d+)\)")
_PAST_CONTEXT = re.compile(r"input \((\d+) tokens\) is larger than the max context size \((\d+)")
# Of a model that may take a text in several batches. It keeps one token free, as for a reply.
_FILLS_CONTEXT = re.compile(r"request \((\d+) tokens\) exceeds the available context size \((\d+)")


class LlamaTexts:
    def __init__(self, client: LlamaClient, context: int, *, only_ranks: bool) -> None:
        self.pool = PoolTurns()
        self.only_ranks = only_ranks
        self._client = client
        self._context = context

    def cannot_generate(self, error: str) -> bool:
        return error.startswith("the current context does not") and "logits computation" in error

    def too_long(self, error: str) -> TooLong | None:
        if said := _PAST_BATCH.match(error):
            batch = int(said[2])
            if batch < self._context:
                return TooLong(int(said[1]), batch, "raise the model's -b and -ub")
            return TooLong(int(said[1]), self._context)
        if said := _PAST_CONTEXT.match(error):
            return TooLong(int(said[1]), int(said[2]))
        if said := _FILLS_CONTEXT.match(error):
            return TooLong(int(said[1]), int(said[2]) - 1)
        return None

    async def start_of(self, text: str, limit: int) -> list[int]:
        """The marks at the end stay, as the model may read its vector from the last one."""
        tokens = await self._client.tokenize(text, with_marks=True)
        if len(tokens) <= limit:
            return tokens
        plain = await self._client.tokenize("a", with_marks=False)
        marked = await self._client.tokenize("a", with_marks=True)
        closing = marked[::-1].index(plain[-1])
        return tokens[: limit - closing] + tokens[len(tokens) - closing :]

    async def count(self, texts: Sequence[Any]) -> int:
        strings = [text for text in texts if isinstance(text, str)]
        given = sum(len(text) for text in texts if isinstance(text, list))
        plain = await self._client.tokenize(strings, with_marks=False)
        marks = await self._client.tokenize("", with_marks=True)
        return given + len(plain) + len(marks) * len(strings)
