"""The ledger of what was forgotten, in a bucket of its own that NATS keeps on its disk."""

import contextlib
from typing import Any

import anyio
import nats.errors
from nats.js import JetStreamContext, api
from nats.js.errors import BucketNotFoundError, KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from swapper.cluster import ledger
from swapper.cluster.forgetting import Forgetting
from swapper.cluster.node_auth import NodeAuth
from swapper.config.sections import Cluster
from swapper.telemetry.events import Events

RETRY_AFTER = 5
_PURPOSE = b"forgotten"


class LedgerBucket:
    def __init__(
        self, settings: Cluster, auth: NodeAuth, events: Events, forgetting: Forgetting
    ) -> None:
        self._settings = settings
        self._auth = auth
        self._events = events
        self._forgetting = forgetting
        self._name = f"{settings.bucket}-forgotten"
        self._key = auth.seal(_PURPOSE, b"")[:8].hex()  # nodes with another secret have another
        self._bucket: KeyValue | None = None
        self._problem = ""

    async def follow(self, jetstream: JetStreamContext, has_tried: anyio.Event) -> None:
        """For the life of a connection. `has_tried` is set after the first catching up."""
        watcher: Any = None
        while True:
            try:
                self._bucket = await self._open(jetstream)
                watcher = watcher or await self._bucket.watch(self._key, meta_only=True)
                while True:
                    await self._exchange(self._bucket)
                    await self._catch_up()
                    has_tried.set()
                    with anyio.move_on_after(RETRY_AFTER):
                        await watcher.updates(timeout=None)
            except (nats.errors.Error, ValueError) as error:
                cause = f'The NATS bucket "{self._name}" can\'t be used ({error})'
                effect = "this node won't hear what was forgotten while it was away"
                fix = "Let NATS store files, and let this node make that bucket"
                self._warn(f"{cause}, so {effect}. {fix}.")
            finally:
                self._bucket = None
            has_tried.set()
            await anyio.sleep(RETRY_AFTER)

    async def share(self) -> None:
        """Publish this node's notes now if NATS is there. Otherwise `follow` does so later."""
        if self._bucket:
            with contextlib.suppress(nats.errors.Error, ValueError):
                await self._exchange(self._bucket)

    async def _open(self, jetstream: JetStreamContext) -> KeyValue:
        try:
            return await jetstream.key_value(self._name)
        except BucketNotFoundError:
            new = api.KeyValueConfig(self._name, replicas=self._settings.replicas)
            new.storage = api.StorageType.FILE
            return await jetstream.create_key_value(new)

    async def _exchange(self, bucket: KeyValue) -> None:
        """Hear the bucket's notes, and add this node's. Raises ValueError and NATS's errors."""
        while True:
            heard: ledger.Ledger = {}
            try:
                entry = await bucket.get(self._key)
                heard = ledger.decode(self._auth.unseal(_PURPOSE, entry.value or b""))
                revision = entry.revision
            except KeyNotFoundError as missing:
                revision = missing.entry.revision if missing.entry else None
            self._forgetting.hear(heard)
            known = self._forgetting.known
            if known == heard:
                return
            with contextlib.suppress(KeyWrongLastSequenceError):  # another node was quicker
                sealed = self._auth.seal(_PURPOSE, ledger.encode(known))
                await bucket.update(self._key, sealed, last=revision)
                return

    async def _catch_up(self) -> None:
        try:
            await self._forgetting.catch_up()
            self._problem = ""
        except OSError as error:
            cause = f"{error.filename} is still there ({error.strerror})"
            self._warn(f"What other nodes have forgotten is not restored, but {cause}. Mend that.")

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._events.warn(problem)
