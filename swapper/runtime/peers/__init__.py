"""Asking peers for their models, and keeping the config's `peer_lists` up to date."""

from dataclasses import replace
from typing import Any

import anyio

from swapper.runtime.peers.follower import Follower
from swapper.runtime.peers.stored import StoredLists
from swapper.runtime.services import Services

FIRST_ANSWER = 2  # seconds for which a request may wait for a list that is fetched the first time


class Peers:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._followers: dict[str, Follower] = {}
        self._stored = StoredLists(services.events)

    async def open(self, config_name: str) -> None:
        await self._stored.open(config_name)
        self.reconfigure()

    def reconfigure(self) -> None:
        """Take on the present config. A peer that has kept its address keeps its list."""
        peers = self._services.config.peers
        for id, follower in list(self._followers.items()):
            if peers.get(id) != follower.peer:
                self._followers.pop(id).scope.cancel()
        for id, peer in peers.items():
            catalog = peer.catalog_settings
            if catalog and id not in self._followers:
                follower = self._followers[id] = Follower(id, peer, catalog, self._services)
                follower.recall(self._stored.get(follower.source))
                self._services.jobs.start("asking a peer for its models", self._follow, follower)
        self._publish()

    async def _follow(self, follower: Follower) -> None:
        with follower.scope:
            while True:
                with self._services.events.containing_faults("asking a peer for its models"):
                    await self._fetch(follower)
                await anyio.sleep(follower.catalog.refresh)

    async def _fetch(self, follower: Follower) -> None:
        if not await follower.fetch():
            return
        before = self._served(follower.id)
        self._publish()
        served = self._served(follower.id)
        if served != before:
            self._services.events.tell(f'Models of the peer "{follower.id}": {len(served)}.')
        follower.warn_of_losses(self._dropped(follower))
        lists = {other.source: other.latest for other in self._followers.values() if other.latest}
        await self._stored.keep(lists)

    def _publish(self) -> None:
        config = self._services.config
        lists = {id: follower.chosen for id, follower in self._followers.items()}
        if lists != config.peer_lists:
            self._services.config = replace(config, peer_lists=lists)

    def _served(self, id: str) -> set[str]:
        models = self._services.config.peer_models.values()
        return {model.name for model in models if model.peer_id == id}

    def _dropped(self, follower: Follower) -> list[str]:
        """The names that something else has already."""
        served = self._served(follower.id)
        return [f"{follower.id}/{row.id}" for row in follower.chosen if row.id not in served]

    async def until_asked(self) -> None:
        """Wait briefly for lists that are on their way, so that a first request finds its model."""
        for follower in list(self._followers.values()):
            if follower.latest is None:
                with anyio.CancelScope(deadline=follower.began_at + FIRST_ANSWER):
                    await follower.has_tried.wait()

    async def refresh(self, id: str) -> None:
        if follower := self._followers.get(id):
            await self._fetch(follower)

    def describe(self, id: str) -> dict[str, Any]:
        """In llama-swap's shape."""
        served = self._served(id)
        row: dict[str, Any] = {"id": id, "models": len(served)}
        if follower := self._followers.get(id):
            found = {"models": len(served.difference(follower.peer.named_models))}
            row["catalog"] = follower.describe() | found | {"dropped": self._dropped(follower)}
        return row
