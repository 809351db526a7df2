"""Snapshots between nodes. They go over HTTP, as NATS's object store is far too slow for them.

An answer is one line of JSON, which describes the snapshot, and then its file.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence

import anyio
import msgspec
import xxhash
from anyio.to_thread import run_sync

from swapper.cache.records import Record, Snapshot
from swapper.cache.slots.messages import SaveAsked
from swapper.cluster.reporting import recent_snapshots
from swapper.config.units import MIB
from swapper.engines.launch import command_key
from swapper.runtime.core import Runtime
from swapper.system.storage import create_private, new_snapshot_path


class Wanted(msgspec.Struct):
    model: str
    marks: list[int]  # the best first
    identity: str | None = None  # the taker's, if it knows it
    holder: str = ""  # in a handover: the node to fetch it from


class _Description(msgspec.Struct):
    identity: str
    size: int
    checksum: str
    record: Record


async def find(
    runtime: Runtime, wanted: Wanted, hashes_of: Callable[[Record], Sequence[int]]
) -> Snapshot | None:
    """The best match. If that is only in a slot, it is saved first."""
    if wanted.model not in runtime.config.models:
        return None
    ranks = {mark: len(wanted.marks) - index for index, mark in enumerate(wanted.marks)}

    def rank(record: Record) -> int:
        return max((ranks.get(mark, 0) for mark in hashes_of(record)), default=0)

    def best() -> Snapshot | None:
        found = recent_snapshots(runtime, wanted.model)
        usable = (s for s in found if wanted.identity in (None, s.identity) and rank(s.record))
        return max(usable, key=lambda s: (rank(s.record), s.record.rewound), default=None)

    instance, snapshot = runtime.instances.get(wanted.model), best()
    if instance and instance.pool:
        to_beat = rank(snapshot.record) if snapshot else 0
        await instance.pool.ask(SaveAsked(lambda record: rank(record) > to_beat))
    snapshot = best()
    return snapshot if snapshot and await runtime.store.verify(snapshot) else None


async def send(snapshot: Snapshot) -> AsyncIterator[bytes]:
    assert snapshot.checksum
    description = _Description(snapshot.identity, snapshot.size, snapshot.checksum, snapshot.record)
    with contextlib.suppress(OSError):  # the taker will find it short
        async with await anyio.open_file(snapshot.path, "rb") as file:
            yield msgspec.json.encode(description) + b"\n"
            while chunk := await file.read(MIB):
                yield chunk


async def receive(runtime: Runtime, model: str, chunks: AsyncIterator[bytes]) -> bool:
    """Raises OSError and ValueError. The snapshot is kept only if it is whole."""
    began, head, store = time.monotonic(), bytearray(), runtime.store
    async for chunk in chunks:
        head += chunk
        if b"\n" in chunk:
            break
    line, _, first = bytes(head).partition(b"\n")
    described = msgspec.json.decode(line, type=_Description)
    folder = await store.folder(command_key(runtime.as_run(model)))
    if not await store.make_room(described.size):
        return False
    path, digest, is_kept = new_snapshot_path(folder), xxhash.xxh3_128(), False
    try:
        with create_private(path) as file:

            def write(data: bytes | bytearray) -> None:
                digest.update(data)
                file.write(data)

            batch = bytearray(first)
            async for chunk in chunks:
                batch += chunk
                if len(batch) >= MIB:
                    await run_sync(write, batch)
                    batch.clear()
            await run_sync(write, batch)
        if digest.hexdigest() == described.checksum:
            can_rewind = not described.record.rewound
            found = described.size, described.identity, described.record
            is_kept = await store.add(path, *found, can_rewind=can_rewind) is not None
    finally:
        if not is_kept:
            store.discard_file(path, described.record)
    if is_kept:
        runtime.events.publish(
            "snapshot",
            model=model,
            action="fetched",
            session=described.record.conversation,
            tokens=described.record.tokens,
            bytes=described.size,
            seconds=time.monotonic() - began,
        )
    return is_kept
