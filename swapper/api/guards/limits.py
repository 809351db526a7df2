"""Limits on requests, applied as they arrive."""

import contextlib
import math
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
from swapper.config.types import Config
from swapper.config.units import KIB, MIB, format_size
from swapper.errors import Refusal
from swapper.runtime import Runtime

# Past either of these, reading a body takes several milliseconds.
LARGE_BYTES = 512 * KIB
LARGE_VALUES = 50_000
BYTES_PER_VALUE = 64  # about what Python needs for one, beside its text
_DEFAULTS = Limits()
# Keys of the scope.
_BODY = "swapper.body"
_UPLOAD = "swapper.upload"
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


def _size_limit(config: Config, *, is_upload: bool) -> tuple[int, str]:
    """The most bytes that a body may have, and the setting that says so.

    llama-swap's setting stands in for those of swapper's own that are at their default.
    """
    if is_upload:
        most = config.limits.upload_size
        default = _DEFAULTS.upload_size
        setting = "limits.uploadSize"
    else:
        most = config.limits.body_size
        default = _DEFAULTS.body_size
        setting = "limits.bodySize"
    if config.max_request_body_mb and most == default:
        return config.max_request_body_mb * MIB, "maxRequestBodyMB"
    return most, setting


async def read_json(request: Request) -> Body:
    """The request's body, parsed once it is known to be within the limits. Raises Refusal."""
    json = await request.body()
    limited: _LimitedBody = request.scope[_BODY]
    limits = limited.limits
    size = JsonSize()
    brackets = min(limits.json_depth, limits.json_objects)
    if len(json) > min(limits.json_values, LARGE_BYTES) or may_open_over(brackets, json):
        for size in measure(json):
            _check_json(size, limits)
            await anyio.lowlevel.checkpoint()
    limited.hold(size.values * BYTES_PER_VALUE)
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
    """Mark the body as one that is spooled to disk. The stack is closed after the reply."""
    request.scope[_UPLOAD] = cleanup = contextlib.AsyncExitStack()
    return cleanup


class _Held:
    """The bytes of all the bodies that are in memory."""

    def __init__(self) -> None:
        self.in_all = 0
        self.by_user: Counter[str] = Counter()


class _LimitedBody:
    """One request's body, which is counted and checked as it arrives."""

    def __init__(
        self, scope: Scope, receive: Receive, runtime: Runtime, held: _Held, user: str
    ) -> None:
        self.limits = runtime.config.limits
        self._config = runtime.config
        self._scope = scope
        self._receive = receive
        self._clock = runtime.clock
        self._held = held
        self._user = user
        self._deadline = self._clock.now() + (self.limits.body_timeout or math.inf)
        self._size = 0
        self._own_bytes = 0  # its share of `held`
        self._is_read = scope["type"] != "http"

    async def receive(self) -> Message:
        if self._is_read:
            return await self._receive()
        if not self._size:
            self._check_size(int(Headers(scope=self._scope).get("content-length", 0)))
        with anyio.move_on_after(self._deadline - self._clock.now()):
            message = await self._receive()
            self._size += len(message.get("body", b""))
            self._is_read = not message.get("more_body")
            self._check_size(self._size)
            if _UPLOAD not in self._scope and self._size > self._own_bytes:
                self.hold(self._size - self._own_bytes)
            return message
        late = f"The body took over {self.limits.body_timeout:g} s, which is limits.bodyTimeout."
        raise Refusal("request_timeout", late)

    def hold(self, more: int) -> None:
        """Count more bytes for this body. One that is alone may pass the limits. Raises Refusal."""
        limits = self.limits
        self._count(more)
        if self._user and self._held.by_user[self._user] > max(limits.user_bytes, self._own_bytes):
            cause = f"This key's open requests hold {format_size(limits.user_bytes)}"
            raise Refusal("queue_full", f"{cause}, which is limits.userBytes.", retry_after=5)
        if self._held.in_all > max(limits.queued_bytes, self._own_bytes):
            cause = f"Open requests hold {format_size(limits.queued_bytes)}"
            raise Refusal("queue_full", f"{cause}, which is limits.queuedBytes.", retry_after=5)

    def release(self) -> None:
        self._count(-self._own_bytes)

    def _count(self, change: int) -> None:
        self._own_bytes += change
        self._held.in_all += change
        self._held.by_user[self._user] += change

    def _check_size(self, size: int) -> None:
        most, setting = _size_limit(self._config, is_upload=_UPLOAD in self._scope)
        if size > most:
            message = f"The body is over {format_size(most)}, which is {setting}."
            raise Refusal("request_too_large", message)


class BodyLimits:
    """The middleware that limits a user's open requests, and the size and time of each body."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime
        self._held = _Held()
        self._open_by_user: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        # Empty for an admin, and for another node, which has applied a user's limits itself.
        user = "" if token_of(request) else caller_of(request).only_owner or ""
        most = self._runtime.config.limits.user_requests
        if user and self._open_by_user[user] >= most:
            message = f"This key has {most} open requests, which is limits.userRequests."
            refusal = Refusal("queue_full", message, retry_after=5)
            await refuse(self._runtime, scope, refusal)(scope, receive, send)
            return
        body = _LimitedBody(scope, receive, self._runtime, self._held, user)
        scope[_BODY] = body
        self._open_by_user[user] += 1
        try:
            await self._app(scope, body.receive, send)
        finally:
            del scope[_BODY]  # a reference cycle would keep the request in memory
            body.release()
            self._open_by_user[user] -= 1
            if _UPLOAD in scope:
                await scope[_UPLOAD].aclose()
