"""Limits on requests, applied as they arrive."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio.to_thread import run_sync
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.dialects.body import Body
from swapper.api.guards.json_size import JsonSize, may_open_over, measure
from swapper.api.guards.refusals import refuse
from swapper.api.guards.roles import caller_of, token_of
from swapper.config.sections import Limits
from swapper.config.units import KIB, format_size
from swapper.errors import Refusal
from swapper.runtime import Runtime

LARGE_BYTES, LARGE_VALUES = 512 * KIB, 50_000  # past these, reading takes several milliseconds
BYTES_PER_VALUE = 64  # about what Python needs for one, beside its text
_UPLOAD, _LIMITS, _HOLD = "swapper.upload", "swapper.limits", "swapper.hold"  # keys of the scope
_IS_LARGE = "swapper.is_large"
_one_at_a_time = anyio.CapacityLimiter(1)  # more would only take turns away from the event loop

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


def _check_json(size: JsonSize, limits: Limits) -> None:
    if size.depth > limits.json_depth:
        message = (
            f"The JSON is nested over {limits.json_depth} levels deep, which is limits.jsonDepth."
        )
        raise Refusal("invalid_request", message)
    for count, most, what, name in (
        (size.objects, limits.json_objects, "objects and lists", "jsonObjects"),
        (size.values, limits.json_values, "names and values", "jsonValues"),
    ):
        if count > most:
            message = f"The JSON has over {most} {what}, which is limits.{name}."
            raise Refusal("request_too_large", message)


async def read_json(request: Request) -> Body:
    json, limits, size = await request.body(), request.scope[_LIMITS], JsonSize()
    brackets = min(limits.json_depth, limits.json_objects)
    if len(json) > min(limits.json_values, LARGE_BYTES) or may_open_over(brackets, json):
        for size in measure(json):
            _check_json(size, limits)
            await anyio.lowlevel.checkpoint()
    request.scope[_HOLD](size.values * BYTES_PER_VALUE)
    request.scope[_IS_LARGE] = len(json) > LARGE_BYTES or size.values > LARGE_VALUES
    return await off_loop(request, Body.parse, json)


async def off_loop(
    request: Request, work: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Work on a large body runs in a thread, so that others' streams go on meanwhile."""
    if request.scope.get(_IS_LARGE):
        return await run_sync(work, *arguments, limiter=_one_at_a_time)
    return work(*arguments)


def as_upload(request: Request) -> contextlib.AsyncExitStack:
    """For a body that is spooled to disk. The stack is closed once the reply has ended."""
    request.scope[_UPLOAD] = cleanup = contextlib.AsyncExitStack()
    return cleanup


class BodyLimits:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime = app, runtime
        self._held = 0  # bytes of all the bodies that are in memory
        self._held_by: Counter[str] = Counter()  # by user
        self._open_by: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, request = self._runtime.config.limits, HTTPConnection(scope)
        user = "" if token_of(request) else caller_of(request).only_owner or ""
        if user and self._open_by[user] >= limits.user_requests:
            message = (
                f"This key has {limits.user_requests} open requests, which is limits.userRequests."
            )
            refusal = Refusal("queue_full", message, retry_after=5)
            return await refuse(self._runtime, scope, refusal)(scope, receive, send)
        deadline = anyio.current_time() + (limits.body_timeout or float("inf"))
        size, held, is_read = 0, 0, scope["type"] != "http"

        def hold(more: int) -> None:
            nonlocal held
            held, self._held = held + more, self._held + more
            self._held_by[user] += more
            if user and self._held_by[user] > max(limits.user_bytes, held):
                cause = f"This key's open requests hold {format_size(limits.user_bytes)}"
                raise Refusal("queue_full", f"{cause}, which is limits.userBytes.", retry_after=5)
            if self._held > max(limits.queued_bytes, held):
                cause = f"Open requests hold {format_size(limits.queued_bytes)}"
                raise Refusal("queue_full", f"{cause}, which is limits.queuedBytes.", retry_after=5)

        def check(total: int) -> None:
            if total > (most := limits.upload_size if _UPLOAD in scope else limits.body_size):
                name = "uploadSize" if _UPLOAD in scope else "bodySize"
                message = f"The body is over {format_size(most)}, which is limits.{name}."
                raise Refusal("request_too_large", message)
            if _UPLOAD not in scope and size > held:
                hold(size - held)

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

        scope[_LIMITS], scope[_HOLD] = limits, hold
        self._open_by[user] += 1
        try:
            await self._app(scope, limited, send)
        finally:
            self._held -= held
            self._held_by[user] -= held
            self._open_by[user] -= 1
            if _UPLOAD in scope:
                await scope[_UPLOAD].aclose()
