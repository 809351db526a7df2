"""Why a prompt was evaluated again, in full or in part."""

from dataclasses import dataclass

from swapper.cache.records import Record
from swapper.telemetry.status import Difference


@dataclass(frozen=True)
class Reason:
    cause: str = ""  # it is logged, so it never holds any of the prompt
    detail: str = ""  # of the machine, such as a path, which only admins may see

    def __bool__(self) -> bool:
        return bool(self.cause)

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause


@dataclass(frozen=True)
class Explanation:
    reason: Reason
    difference: Difference | None = None
    compared_with: Record | None = None  # the cache that the difference quotes, without its text
