"""An endpoint whose uploads must outlive the function that reads them."""

import contextlib
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

Handler = Callable[[Request, contextlib.AsyncExitStack], Awaitable[ASGIApp]]


class Relaying:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            answer = await self._handler(Request(scope, receive), cleanup)
            await answer(scope, receive, send)
