"""The stretches of text that show where finished requests left their caches.

They are kept apart from the requests' records, which are logged, and only ever in memory.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from swapper.cache.records import Record, ToForget
from swapper.config.types import Config
from swapper.runtime.calls import Call, OpenCalls
from swapper.runtime.services import Services
from swapper.system.hashing import owner_for
from swapper.telemetry.status import Difference


@dataclass(frozen=True)
class _Kept:
    difference: Difference
    owner: str
    conversation: str
    session: str | None
    begun_at: float
    compared_with: Record  # which may be another conversation of that owner

    def is_covered_by(self, to_forget: ToForget) -> bool:
        if to_forget.covers(self.owner, self.conversation, self.session, self.begun_at):
            return True
        return to_forget.covers_record(self.compared_with)


class Differences:
    def __init__(self, services: Services, calls: OpenCalls) -> None:
        self._services = services
        self._calls = calls
        self._kept: dict[int, _Kept] = {}  # by request number, in the order of their ends
        self._erased: Counter[str] = Counter()

    def note(self, call: Call) -> None:
        """Keep the difference of a request that has ended, if it has one."""
        grant = call.progress.grant
        found = call.explanation()
        if not (grant and call.conversation and found.difference and found.compared_with):
            return
        config = self._services.config
        if call.progress.is_forgotten or call.owner not in _owners(config):
            return
        self._kept[call.progress.number] = _Kept(
            difference=found.difference,
            owner=call.owner,
            conversation=grant.conversation,
            session=call.conversation.session,
            begun_at=grant.begun_at,
            compared_with=found.compared_with,
        )
        while len(self._kept) > config.metrics_max_in_memory:
            del self._kept[next(iter(self._kept))]

    def of(self, number: int, owner: str) -> Difference | None:
        """A request's difference, if the request was this owner's."""
        kept = self._kept.get(number)
        return kept.difference if kept and kept.owner == owner else None

    def erased_for(self, owner: str) -> int:
        """How many of an owner's have been erased. A reader that keeps copies watches it."""
        return self._erased[owner]

    def forget(self, to_forget: ToForget) -> None:
        """Erase those that quote these conversations, and let no open request quote them."""
        for call in self._calls:
            if call.progress.grant:
                call.progress.grant.forget(to_forget)
        self._erase(lambda kept: kept.is_covered_by(to_forget))

    def forget_removed_keys(self) -> None:
        owners = _owners(self._services.config)
        self._erase(lambda kept: kept.owner not in owners)

    def _erase(self, is_meant: Callable[[_Kept], bool]) -> None:
        for number, kept in list(self._kept.items()):
            if is_meant(kept):
                del self._kept[number]
                self._erased[kept.owner] += 1


def _owners(config: Config) -> set[str]:
    """Those who can ask this swapper. Without keys, that is the one owner with no name."""
    return set(map(owner_for, config.api_keys)) or {""}
