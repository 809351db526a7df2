"""Limits on request bodies, applied as they arrive."""

import contextlib
from itertools import accumulate

import anyio
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.dialects.body import Body
from swapper.config.units import format_size
from swapper.errors import Refusal
from swapper.runtime import Runtime

_UPLOAD, _JSON_DEPTH = "swapper.upload", "swapper.json_depth"  # keys of the scope

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def nesting(json: bytes) -> int:
    """The depth of a JSON text, without parsing it."""
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    steps = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(memoryview(steps).cast("b")), default=0)


def _count_up_to(most: int, byte: bytes, text: bytes) -> int:
    """`find` is many times faster than `count` over a long stretch, such as an image."""
    count = at = 0
    while count < most and (at := text.find(byte, at) + 1):
        count += 1
    return count


async def read_json(request: Request) -> Body:
    json, limit = await request.body(), request.scope[_JSON_DEPTH]
    openings = sum(_count_up_to(limit + 1, bracket, json) for bracket in (b"[", b"{"))
    if openings > limit and nesting(json) > limit:
        message = f"The JSON is nested over {limit} levels deep, which is limits.jsonDepth."
        raise Refusal("invalid_request", message)
    return Body.parse(json)


def as_upload(request: Request) -> contextlib.AsyncExitStack:
    """For a body that is spooled to disk. The stack is closed once the reply has ended."""
    request.scope[_UPLOAD] = cleanup = contextlib.AsyncExitStack()
    return cleanup


class BodyLimits:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime = app, runtime
        self._held = 0  # bytes of all the bodies that are in memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits = self._runtime.config.limits
        deadline = anyio.current_time() + (limits.body_timeout or float("inf"))
        scope[_JSON_DEPTH], size, held = limits.json_depth, 0, 0
        is_read = scope["type"] != "http"

        def check(total: int) -> None:
            nonlocal held
            if total > (most := limits.upload_size if _UPLOAD in scope else limits.body_size):
                name = "uploadSize" if _UPLOAD in scope else "bodySize"
                message = f"The body is over {format_size(most)}, which is limits.{name}."
                raise Refusal("request_too_large", message)
            if _UPLOAD not in scope and size > held:
                self._held, held = self._held + size - held, size
                if self._held > max(limits.queued_bytes, size):
                    shown = format_size(limits.queued_bytes)
                    message = f"Open requests hold {shown}, which is limits.queuedBytes."
                    raise Refusal("queue_full", message, retry_after=5)

        async def limited() -> Message:
            nonlocal size, is_read
            if is_read:
                return await receive()
            if not size:
                check(int(Headers(scope=scope).get("content-length", 0)))
            with anyio.CancelScope(deadline=deadline):
                message = await receive()
                size += len(message.get("body", b""))
                is_read = not message.get("more_body")
                check(size)
                return message
            late = f"The body took over {limits.body_timeout:g} s, which is limits.bodyTimeout."
            raise Refusal("request_timeout", late)

        try:
            await self._app(scope, limited, send)
        finally:
            self._held -= held
            if _UPLOAD in scope:
                await scope[_UPLOAD].aclose()
