"""What the snapshot store holds for one server, as the slot scheduler is told it. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass

from swapper.cache.records import Offer, PrefixIndex, Scope, Snapshot


@dataclass(frozen=True, slots=True)
class Stock:
    """The store as it is at one event. It is valid only while that event is handled."""

    is_on: bool
    can_write: bool
    ram_limit: int  # bytes; 0 if the server can't save to RAM
    by_scope: Mapping[Scope, PrefixIndex]  # the snapshots that this server could take
    offer: Offer

    def near(self, scope: Scope, text: bytes) -> list[Snapshot]:
        """The snapshots on offer among which the best one for this text is."""
        index = self.by_scope.get(scope)
        if index is None:
            return []
        return [snapshot for snapshot in index.candidates(text) if self.offer.includes(snapshot)]
