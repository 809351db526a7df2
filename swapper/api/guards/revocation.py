"""Ending the streams and sockets of a key once a reload has removed or changed it."""

import anyio
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.guards.refusals import refuse
from swapper.api.guards.roles import caller_of
from swapper.errors import key_needed
from swapper.runtime import Runtime
from swapper.telemetry.events import Event

_ENDLESS = (b"x-accel-buffering", b"no")  # any other reply must not look complete


def while_valid(app: ASGIApp, runtime: Runtime) -> ASGIApp:
    """The app, cut short if a reload takes the caller's key away."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        caller = caller_of(HTTPConnection(scope))
        checked = runtime.config
        work = anyio.CancelScope()
        has_begun = scope["type"] != "http"
        is_open_stream = False

        def check(event: Event) -> None:  # before the event can reach the stream
            nonlocal checked
            if checked is not runtime.config:
                checked = runtime.config
                if not caller.is_valid_under(checked):
                    work.cancel()

        async def sending(message: Message) -> None:
            nonlocal has_begun, is_open_stream
            await anyio.lowlevel.checkpoint_if_cancelled()
            has_begun = True
            if message["type"] == "http.response.start":
                is_open_stream = _ENDLESS in message["headers"]
            elif not message.get("more_body"):
                is_open_stream = False
            await send(message)

        with work, runtime.events.listening(check):
            await app(scope, receive, sending)
        if work.cancelled_caught and is_open_stream:
            await send({"type": "http.response.body"})
        elif work.cancelled_caught and not has_begun:
            await refuse(runtime, scope, key_needed())(scope, receive, send)

    return serve
