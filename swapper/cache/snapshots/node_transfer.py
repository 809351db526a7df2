"""A snapshot as a stream of bytes, for another node: a line of JSON about it, and then its file."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio
import msgspec
import xxhash
from anyio.to_thread import run_sync

from swapper.cache.records import Record, Snapshot
from swapper.cache.snapshots.holdings import Holdings
from swapper.cache.snapshots.room import Room
from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.system.file_system import create_private
from swapper.system.hashing import checksum
from swapper.system.storage import new_snapshot_path


class _Description(msgspec.Struct):
    identity: str
    size: int
    checksum: str
    record: Record


async def send(holdings: Holdings, snapshot: Snapshot) -> AsyncIterator[bytes]:
    """The stream of a snapshot. If that has gone or can't be read, the taker finds it short."""
    if snapshot not in holdings:
        return
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        path = held.enter_context(holdings.tier_of(snapshot).reading(snapshot))
        digest = snapshot.checksum or await run_sync(checksum, path)
        description = _Description(snapshot.identity, snapshot.size, digest, snapshot.record)
        async with await anyio.open_file(path, "rb") as file:
            held.close()  # a slow taker must not hold up a load that needs the RAM
            yield msgspec.json.encode(description) + b"\n"
            while chunk := await file.read(MIB):
                yield chunk


async def receive(
    holdings: Holdings,
    room: Room,
    model: Model,
    chunks: AsyncIterator[bytes],
    is_forgotten: Callable[[Record], bool],
) -> Snapshot | None:
    """Keep a stream's snapshot if it is whole and not forgotten. Raises OSError and ValueError."""
    head = bytearray()
    async for chunk in chunks:
        head += chunk
        if b"\n" in chunk:
            break
    line, _, start = head.partition(b"\n")
    sent = msgspec.json.decode(line, type=_Description)
    record = sent.record.begun_by(holdings.clock.wall())
    if is_forgotten(record):
        return None
    path = new_snapshot_path(await holdings.claim(model))
    if not await room.make_on_disk(sent.size):
        return None
    kept = None
    try:
        if await _write(path, start, chunks) == sent.checksum:
            snapshot = Snapshot(record, sent.identity, path, sent.size, holdings.clock.wall())
            if await room.admit(snapshot, can_rewind=not record.rewound):
                kept = snapshot
            if is_forgotten(record):  # while it was on its way
                holdings.discard(snapshot)
                kept = None
    finally:
        if not kept:
            holdings.disk.delete(path, record)
    return kept


async def _write(path: Path, batch: bytearray, chunks: AsyncIterator[bytes]) -> str:
    """Write the bytes at hand and the rest of the stream to a file, and return its checksum."""
    digest = xxhash.xxh3_128()
    with create_private(path) as file:

        def write_batch() -> None:
            digest.update(batch)
            file.write(batch)
            batch.clear()

        async for chunk in chunks:
            batch.extend(chunk)
            if len(batch) >= MIB:
                await run_sync(write_batch)
        await run_sync(write_batch)
    return digest.hexdigest()
