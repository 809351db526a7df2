"""This node's copy of the cluster's ledger, and forgetting what it has missed."""

import contextlib
from functools import partial

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Record, ToForget
from swapper.cluster import ledger
from swapper.cluster.ledger import EVERYTHING, Ledger, Subject
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.config.sections import Cluster
from swapper.runtime import Runtime
from swapper.system.file_system import make_private_folder
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically


class Forgetting:
    def __init__(self, runtime: Runtime, settings: Cluster, hasher: PrefixHasher) -> None:
        self._runtime = runtime
        self._hasher = hasher
        self._path = state_home() / "forgotten" / f"{digest(settings.bucket, settings.name)}.json"
        self._done: Ledger = {}  # the notes that this node has carried out
        self._due: Ledger = {}
        self._heard: Ledger = {}
        self._storing = anyio.Lock()
        with contextlib.suppress(OSError, ValueError):  # then it carries every note out again
            self._done = ledger.decode(self._path.read_bytes())
        # Until it has heard the ledger, any conversation from before now may have been forgotten.
        started = runtime.clock.wall()
        runtime.sessions.withhold(ToForget(lambda owner: True, None, lambda *names: started))

    @property
    def known(self) -> Ledger:
        return ledger.merged(self._done, self._heard)

    def is_forgotten(self, record: Record) -> bool:
        return self._to_forget(self.known).covers_record(record)

    async def note(self, owners: set[str], name: str | None, at: float) -> None:
        """Write down what a user of this node has had forgotten."""
        hashed = EVERYTHING if name is None else self._hash(name)
        notes = {Subject(self._hash(owner), hashed): at for owner in owners}
        await self._add_done(notes)

    def hear(self, heard: Ledger) -> None:
        """Take in the cluster's notes. What they name is withheld until `catch_up` erases it."""
        self._due = ledger.merged(self._due, ledger.news(heard, self.known))
        self._heard = ledger.merged(self._heard, heard)
        self._withhold_due()

    async def catch_up(self) -> None:
        """Erase what the heard notes name. Raises OSError if a copy may be left on the disk."""
        due = self._due
        heard = self._heard
        if due:
            to_forget = self._to_forget(due)
            # Conversations are kept outside the runtime too.
            self._runtime.events.publish("forgetting", to_forget=to_forget)
            forgotten, _ = await self._runtime.sessions.forget(to_forget)
            self._due = {subject: at for subject, at in self._due.items() if due.get(subject) != at}
            self._withhold_due()
            if forgotten:
                count = len(forgotten)
                self._runtime.events.tell(f"Conversations forgotten on other nodes: {count}.")
        await self._add_done(heard)

    async def _add_done(self, notes: Ledger) -> None:
        before = self._done
        self._done = ledger.merged(before, notes)
        if self._done != before:
            async with self._storing:
                with contextlib.suppress(OSError):  # NATS and the other nodes have it too
                    await run_sync(self._write, ledger.encode(self._done))

    def _write(self, data: bytes) -> None:
        make_private_folder(self._path.parent)
        write_atomically(self._path, data)

    def _withhold_due(self) -> None:
        self._runtime.sessions.withhold(self._to_forget(self._due) if self._due else None)

    def _to_forget(self, notes: Ledger) -> ToForget:
        return ToForget(lambda owner: True, None, partial(self._forgotten_at, notes))

    def _forgotten_at(
        self, notes: Ledger, owner: str, conversation: str | None, session: str | None
    ) -> float:
        names = [self._hash(name) for name in (conversation, session) if name is not None]
        return ledger.forgotten_at(notes, self._hash(owner), names)

    def _hash(self, name: str) -> int:
        return self._hasher.name("forgotten", name)
