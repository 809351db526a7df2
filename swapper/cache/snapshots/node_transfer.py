"""A snapshot as a stream of bytes, for another node: a line of JSON about it, and then its file."""

import contextlib
from collections.abc import AsyncIterator, Callable

import anyio
import msgspec
import xxhash
from anyio.to_thread import run_sync

from swapper.cache.records import Record, Snapshot
from swapper.cache.snapshots.store import Store
from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.system.hashing import checksum
from swapper.system.storage import create_private, new_snapshot_path


class _Description(msgspec.Struct):
    identity: str
    size: int
    checksum: str
    record: Record


async def send(store: Store, snapshot: Snapshot) -> AsyncIterator[bytes]:
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:  # the taker finds it short
        path = snapshot.path
        if snapshot in store.index.in_ram:
            path = held.enter_context(store.ram.reading(snapshot))
        digest = snapshot.checksum or await run_sync(checksum, path)
        description = _Description(snapshot.identity, snapshot.size, digest, snapshot.record)
        async with await anyio.open_file(path, "rb") as file:
            held.close()  # a slow taker must not hold up a load that needs the RAM
            yield msgspec.json.encode(description) + b"\n"
            while chunk := await file.read(MIB):
                yield chunk


async def receive(
    store: Store, model: Model, chunks: AsyncIterator[bytes], is_forgotten: Callable[[Record], bool]
) -> Snapshot | None:
    """Raises OSError and ValueError. It is kept only if it is whole, and not forgotten."""
    head = bytearray()
    async for chunk in chunks:
        head += chunk
        if b"\n" in chunk:
            break
    line, _, batch = head.partition(b"\n")
    sent = msgspec.json.decode(line, type=_Description)
    sent.record = sent.record.begun_by(store.clock.wall())
    if is_forgotten(sent.record):
        return None
    path, digest, kept = new_snapshot_path(await store.claim(model)), xxhash.xxh3_128(), None
    if not await store.room.make_on_disk(sent.size):
        return None
    try:
        with create_private(path) as file:

            def write() -> None:
                digest.update(batch)
                file.write(batch)
                batch.clear()

            async for chunk in chunks:
                batch.extend(chunk)
                if len(batch) >= MIB:
                    await run_sync(write)
            await run_sync(write)
        if digest.hexdigest() == sent.checksum:
            snapshot = Snapshot(sent.record, sent.identity, path, sent.size, store.clock.wall())
            if await store.add(snapshot, can_rewind=not sent.record.rewound):
                kept = snapshot
            if is_forgotten(sent.record):  # while it was on its way
                store.discard(snapshot)
                kept = None
    finally:
        if not kept:
            store.disk.delete(path, sent.record)
    return kept
