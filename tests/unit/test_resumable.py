"""Resumable streams stay within their memory."""

import anyio

from swapper.api.relay import resumable
from swapper.runtime.calls import Call
from swapper.system.clock import Clock


async def finished(kept, name, size):
    stream = kept.open(name, Call("a", "/", Clock()))
    stream.has_client = False
    await stream.recording(None)({"body": bytes(size)})
    stream.finish()
    return stream


def test_a_long_stream_keeps_its_end():
    async def read():
        stream = await finished(resumable.Streams(Clock()), "a", resumable.KEPT_BYTES + 10)
        return [[len(piece) async for piece in stream.follow(offset)] for offset in (9, 10)]

    assert anyio.run(read) == [[], [resumable.KEPT_BYTES]]


def test_finished_streams_go_by_age_and_by_size(monkeypatch):
    monkeypatch.setattr(resumable, "FINISHED_BYTES", 25)

    async def names_kept(ages):
        kept = resumable.Streams(Clock())
        kept.open("running", Call("a", "/", Clock()))
        for name, age in ages.items():
            (await finished(kept, name, 10)).completed_at -= age
        return set(kept.of(""))

    assert anyio.run(names_kept, {"a": 30, "b": 20, "c": 10}) == {"running", "b", "c"}
    assert anyio.run(names_kept, {"a": resumable.KEPT_SECONDS + 1, "b": 0}) == {"running", "b"}
