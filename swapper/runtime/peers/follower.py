"""One peer's list of models, and how its fetches have gone."""

import math
from datetime import UTC, datetime
from typing import Any

import anyio

from swapper.config import peer_rules
from swapper.config.listed import Listed
from swapper.config.sections import Catalog, Peer
from swapper.engines import model_lists
from swapper.engines.capabilities import EngineError
from swapper.errors import printable
from swapper.runtime.peers.stored import PeerList
from swapper.runtime.services import Services
from swapper.system.hashing import digest

SHORTEST_GAP = 5  # seconds from the end of one fetch to the next
LONGEST_FETCH = 60


class Follower:
    def __init__(self, id: str, peer: Peer, catalog: Catalog, services: Services) -> None:
        self.id = id
        self.peer = peer
        self.catalog = catalog
        self.source = digest(id, peer.proxy, catalog.path)  # names its stored list
        self.scope = anyio.CancelScope()  # of its periodic fetches
        self.began_at = anyio.current_time()
        self.has_tried = anyio.Event()
        self.latest: PeerList | None = None
        self.chosen: tuple[Listed, ...] = ()  # those that its ids and rules ask for
        self._services = services
        self._is_live = False
        self._available = 0
        self._truncated = 0
        self._tried_at = -math.inf
        self._error = ""
        self._losses: list[str] = []
        self._fetching = anyio.Lock()

    def recall(self, earlier: PeerList | None) -> None:
        if earlier:
            self._take(earlier)

    async def fetch(self) -> bool:
        """Returns whether it has a fresh list. After a failure, the last one stands."""
        clock = self._services.clock
        url = self.peer.proxy + self.catalog.path
        patience = min(self.catalog.refresh, LONGEST_FETCH)
        async with self._fetching:
            if clock.now() < self._tried_at + SHORTEST_GAP:
                return False
            try:
                rows = await model_lists.fetch(
                    self._services.machine, url, self.peer.auth, patience
                )
            except EngineError as error:
                self._note_failure(error)
                return False
            finally:
                self._tried_at = clock.now()
                self.has_tried.set()
            self._error = ""
            self._is_live = True
            self._take(PeerList(fetched_at=clock.wall(), rows=tuple(rows)))
            return True

    def _note_failure(self, error: EngineError) -> None:
        cause = printable(self._services.config.redact(str(error)))
        if cause != self._error:
            key = "apiKey" if error.status in (401, 403) else "proxy and catalog.path"
            outcome = "Its last list stands" if self.latest else "swapper will ask again"
            what = f'The peer "{self.id}" did not list its models: {cause}'
            self._services.events.warn(f"{what}. {outcome}. Check its {key}.")
        self._error = cause

    def _take(self, fetched: PeerList) -> None:
        takes_all = self.catalog.transitive
        rows = {row.id: row for row in fetched.rows if takes_all or not row.is_second_hand}
        named = self.peer.named_models
        added = peer_rules.choose(self.peer.rules, rows.keys() - set(named))
        wanted = [*named, *added[: self.catalog.limit]]
        self.latest = fetched
        self.chosen = tuple(rows[id] for id in wanted if id in rows)
        self._available = len(rows)
        self._truncated = len(added[self.catalog.limit :])

    def warn_of_losses(self, dropped: list[str]) -> None:
        """Of models that its rules add and that are not served, once for each."""
        losses = [f'"{name}" is not served, as that name is taken. Rename one.' for name in dropped]
        if self._truncated:
            what = f'The peer "{self.id}" has {self._truncated} more models than are served'
            losses.append(f"{what}. Raise its catalog.limit, or narrow its rules.")
        for loss in losses:
            if loss not in self._losses:
                self._services.events.warn(loss)
        self._losses = losses

    def describe(self) -> dict[str, Any]:
        """In llama-swap's words."""
        status = {"peerID": self.id, "available": self._available, "truncated": self._truncated}
        if self.latest:
            status["source"] = "live" if self._is_live else "cache"
            status["fetchedAt"] = _as_text(self.latest.fetched_at)
        if self.has_tried.is_set():
            status["lastAttempt"] = _as_text(self._services.clock.wall_at(self._tried_at))
        if self._error:
            status["lastError"] = self._error
        return status


def _as_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")
