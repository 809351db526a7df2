"""What a running server offers for the texts that it embeds or ranks."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import anyio


@dataclass(frozen=True)
class TooLong:
    """A text that the server has refused."""

    tokens: int
    limit: int
    remedy: str = ""  # by which the server would take longer ones


class PoolTurns:
    """Lets requests share a server's KV pool, or have it alone, in the order in which they ask."""

    def __init__(self) -> None:
        self.has_overflowed = False  # which it never does with a model that has no KV cache
        self._door = anyio.Lock()
        self._sharing = 0
        self._emptied: anyio.Event | None = None

    @contextlib.asynccontextmanager
    async def together(self) -> AsyncIterator[None]:
        async with self._door:
            self._sharing += 1
        try:
            yield
        finally:
            self._sharing -= 1
            if self._emptied and not self._sharing:
                self._emptied.set()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._door:
            if self._sharing:
                self._emptied = anyio.Event()
                await self._emptied.wait()
            yield


class Texts(Protocol):
    pool: PoolTurns
    only_ranks: bool  # so what it gives as an embedding is none

    def cannot_generate(self, error: str) -> bool:
        """Whether the server's error means that its model can only embed or rank."""

    def too_long(self, error: str) -> TooLong | None:
        """None if the server's error has another cause."""

    async def start_of(self, text: str, limit: int) -> list[int]:
        """The tokens of as much of a text as fits, with its marks. Raises EngineError."""

    async def count(self, texts: Sequence[Any]) -> int:
        """The tokens that embedding them takes, less any media. Raises EngineError."""
