"""Following the event stream over HTTP."""

from collections import deque
from collections.abc import AsyncIterator, Callable

import anyio
from starlette.responses import StreamingResponse

from swapper.runtime import Runtime
from swapper.telemetry.events import Event

MOST_UNSENT = 1 << 20
IDLE_CHECK = 1.0


async def follow(
    runtime: Runtime, first: Callable[[], bytes], render: Callable[[Event], bytes | None]
) -> AsyncIterator[bytes]:
    """`first`, then the events as they come. A reader that falls behind loses the oldest."""
    unsent: deque[bytes] = deque()
    size = 0
    news = anyio.Event()

    def on_event(event: Event) -> None:
        nonlocal size
        if data := render(event):
            unsent.append(data)
            size += len(data)
            while size > MOST_UNSENT and len(unsent) > 1:
                size -= len(unsent.popleft())
            news.set()

    with runtime.events.listening(on_event):
        yield first()
        while not runtime.commands.has_shut_down:
            with anyio.move_on_after(IDLE_CHECK):
                await news.wait()
            batch = b"".join(unsent)
            size = 0
            news = anyio.Event()
            unsent.clear()
            if batch:
                yield batch


def live_response(chunks: AsyncIterator[bytes], media_type: str) -> StreamingResponse:
    headers = {
        "x-accel-buffering": "no",
        "cache-control": "no-store",
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(chunks, media_type=media_type, headers=headers)
