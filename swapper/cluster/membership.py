"""Who is in the cluster: each node's state under its own key in a JetStream key-value bucket."""

import contextlib
import logging
import ssl
from typing import Any

import anyio
import nats
import nats.errors
from nats.aio.client import Client
from nats.js import JetStreamContext, api
from nats.js.errors import BucketNotFoundError
from nats.js.kv import KeyValue

from swapper.cluster import state
from swapper.cluster.ledger_bucket import LedgerBucket
from swapper.cluster.node_auth import NodeAuth
from swapper.cluster.reporting import Reporter
from swapper.cluster.state import FORGOTTEN_AFTER, HEARTBEAT, SILENT_AFTER, Member, NodeState
from swapper.config.sections import Cluster
from swapper.system.clock import Clock
from swapper.system.hashing import digest
from swapper.telemetry.events import Events

KEY_LIFETIME = 10
# Every report goes to every node, so each node reports less often as there are more.
PAUSE_PER_NODE = 0.005
TIMEOUT = 3


class Membership:
    def __init__(
        self,
        *,
        settings: Cluster,
        boot: str,
        auth: NodeAuth,
        events: Events,
        clock: Clock,
        reporter: Reporter,
        ledger: LedgerBucket,
    ) -> None:
        self._ledger = ledger
        self._settings = settings
        self._boot = boot
        self._auth = auth
        self._events = events
        self._clock = clock
        self._reporter = reporter
        self._key = digest(settings.name)
        self.members: dict[str, Member] = {}  # by key; not this node
        self.is_connected = False
        self.has_tried = anyio.Event()
        # A watcher is told nothing when a key expires, so members are aged here: against this
        # node's own last report coming back, which stands still while NATS is down.
        self._echo_at = clock.now()
        self._changed = anyio.Event()
        self._bucket: KeyValue | None = None
        self._warned: set[str] = set()
        logging.getLogger("nats").setLevel(logging.CRITICAL)

    def is_silent(self, member: Member) -> bool:
        return self._echo_at - member.heard_at > SILENT_AFTER

    def report_soon(self) -> None:
        self._changed.set()

    async def leave(self) -> None:
        bucket = self._bucket
        self._bucket = None
        with anyio.move_on_after(1), contextlib.suppress(nats.errors.Error):
            if bucket:
                await bucket.delete(self._key)

    async def run(self) -> None:
        while True:
            try:
                await self._stay_connected()
            except* (nats.errors.Error, OSError, ValueError, ImportError) as failures:
                cause = str(failures.exceptions[0]) or "no answer"
                fix = "" if self.is_connected else " It must run with -js; check cluster.nats too."
                plan = "Serving on with what is known of the other nodes, and trying again"
                self._warn_once("nats", f"NATS can't be used ({cause}). {plan}.{fix}")
            finally:
                self.is_connected = False
                self.has_tried.set()
            await anyio.sleep(HEARTBEAT / 2)

    async def _stay_connected(self) -> None:
        """A new connection each time, as a restarted server has lost our bucket and our watch."""
        client = Client()
        try:
            with anyio.fail_after(TIMEOUT * len(self._settings.servers)):
                await client.connect(**self._options())
                jetstream = client.jetstream(timeout=TIMEOUT)
                bucket = await self._open_bucket(jetstream)
            async with anyio.create_task_group() as tasks:
                # It offers the other nodes nothing before it has forgotten what they have.
                has_caught_up = anyio.Event()
                tasks.start_soon(self._ledger.follow, jetstream, has_caught_up)
                await has_caught_up.wait()
                with anyio.fail_after(TIMEOUT):
                    watcher = await bucket.watchall()
                self._bucket = bucket
                tasks.start_soon(self._keep_reporting)
                await self._keep_listening(watcher)
        finally:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(Exception):
                await client.close()

    def _options(self) -> dict[str, Any]:
        settings = self._settings
        options: dict[str, Any] = {"servers": settings.servers, "name": f"swapper {settings.name}"}
        if settings.credentials:
            options["user_credentials"] = settings.credentials
        if settings.tls_ca or settings.tls_cert:
            tls = options["tls"] = ssl.create_default_context(cafile=settings.tls_ca or None)
            if settings.tls_cert:
                tls.load_cert_chain(settings.tls_cert, settings.tls_key or None)
        return options | {"allow_reconnect": False, "connect_timeout": TIMEOUT}

    async def _open_bucket(self, jetstream: JetStreamContext) -> KeyValue:
        try:
            return await jetstream.key_value(self._settings.bucket)
        except BucketNotFoundError:
            new = api.KeyValueConfig(self._settings.bucket, replicas=self._settings.replicas)
            new.ttl = KEY_LIFETIME
            new.storage = api.StorageType.MEMORY
            return await jetstream.create_key_value(new)

    async def _keep_reporting(self) -> None:
        while self._bucket:
            self._changed = anyio.Event()
            report = self._auth.seal(b"state", state.encode(self._reporter.state()))
            await self._bucket.put(self._key, report)
            pause = PAUSE_PER_NODE * (len(self.members) + 1)
            await anyio.sleep(pause)
            with anyio.move_on_after(HEARTBEAT - pause):
                await self._changed.wait()

    async def _keep_listening(self, watcher: Any) -> None:
        while True:
            with anyio.fail_after(SILENT_AFTER):
                entry = await watcher.updates(timeout=None)
            if entry is None:  # the end of what was there before
                continue
            if entry.operation in ("DEL", "PURGE"):
                if gone := self.members.pop(entry.key, None):
                    self._events.tell(f'Node "{gone.state.name}" has left.')
                continue
            try:
                self._hear(entry.key, state.decode(self._auth.unseal(b"state", entry.value)))
            except ValueError as error:
                self._warn_once(entry.key, f"A node in the NATS bucket is ignored, as {error}.")

    def _hear(self, key: str, heard: NodeState) -> None:
        now = self._clock.now()
        if key != digest(heard.name):
            raise ValueError("it stands under another node's key")
        if key != self._key:
            if key not in self.members:
                self._events.tell(f'Node "{heard.name}" has joined, at {heard.url}.')
            known = self.members.setdefault(key, Member(heard, now, {}))
            known.state = heard
            known.heard_at = now
            known.sent = {}
            return
        if self.is_connected and heard.boot != self._boot:
            message = f'Another node is called "{heard.name}" too. Change cluster.name.'
            self._warn_once("name", message)
        if not self.is_connected and heard.boot == self._boot:
            self.is_connected = True
            self._warned.discard("nats")
            self._events.tell(f'Joined the cluster as "{heard.name}".')
            self.has_tried.set()
            for member in self.members.values():  # they need a moment to reconnect too
                member.heard_at = min(now, member.heard_at + now - self._echo_at)
        self._echo_at = now
        self.members = {k: m for k, m in self.members.items() if now - m.heard_at < FORGOTTEN_AFTER}

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._events.warn(message)
