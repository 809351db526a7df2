"""What a model's servers have answered, so that the same question isn't put to each of them."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Answers:
    """The answers of a model's earlier servers. They hold for as long as nothing else changes."""

    def __init__(self) -> None:
        self.announces_load = False  # its latest server printed a line once it had loaded
        self._circumstances: object = None
        self._known: dict[str, Any] = {}

    def begin(self, circumstances: object) -> None:
        """Turn to a new server. `circumstances` is all that its answers depend on, if known."""
        if circumstances is None or circumstances != self._circumstances:
            self.forget()
        self._circumstances = circumstances

    def compare(self, question: str, answer: object) -> None:
        """Note an answer that every server gives. If it has changed, so may all the others."""
        if self._known.get(question, answer) != answer:
            self.forget()
        self.note(question, answer)

    def forget(self) -> None:
        self._known = {}

    def get(self, question: str) -> Any:
        return self._known.get(question)

    def note(self, question: str, answer: object) -> None:
        self._known[question] = answer

    async def to(self, question: str, ask: Callable[[], Awaitable[T]]) -> T:
        """The earlier answer, or else a new one. An error is no answer, and neither is None."""
        known = self._known  # one that comes after a forgetting must not be kept
        if known.get(question) is None:
            known[question] = await ask()
        answer: T = known[question]
        return answer
