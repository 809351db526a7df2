"""Relaying a websocket."""

import contextlib
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

import anyio
from starlette.datastructures import Headers
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from swapper.api.guards.access import without_keys
from swapper.api.guards.roles import caller_of
from swapper.api.relay.outbound import Target
from swapper.config.types import COMFYUI, Model, PeerModel
from swapper.errors import Refusal, not_loaded
from swapper.runtime import Runtime

GOING_AWAY, SERVER_ERROR = 1001, 1011
SWITCHED = 101  # the status of a socket that has its model


async def bridge(
    runtime: Runtime, socket: WebSocket, model: Model | PeerModel, path: str, *, may_load: bool
) -> None:
    """An open socket counts as a running request. Raises Refusal before it is accepted."""
    if isinstance(model, PeerModel):
        link = _Bridge(socket, withheld_keys=runtime.config.api_keys)
        return await link.run(Target.of_peer(model.peer, runtime.config), path)
    if model.compat.ignore_websockets or model.id == COMFYUI:
        target = Target.of_lease(runtime.requests.peek(model.id), runtime.config)
        return await _Bridge(socket).run(target, path)
    if not (may_load or runtime.view.model(model.id).is_serving):
        raise not_loaded(model.id)
    link = _Bridge(socket)
    call = caller_of(socket).call(model.id, path)

    async def give_way_when_silent() -> None:
        """A page that is merely left open must not keep other models waiting for ever."""
        while limit := runtime.config.stall_timeout:
            await anyio.sleep(min(limit, 1))
            is_wanted_gone = runtime.view.model(model.id).state == "draining"
            if is_wanted_gone and time.monotonic() - link.moved_at > limit:
                link.scope.cancel()

    waiting = anyio.CancelScope()
    refusals: list[Refusal] = []

    def interrupt(refusal: Refusal) -> None:
        if call.result.status != SWITCHED:
            refusals.append(refusal)
            waiting.cancel()
        link.scope.cancel()

    async def notice_leaving(watching: anyio.CancelScope) -> None:
        with watching:
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
            call.result.error = "client_left"
            waiting.cancel()

    with runtime.requests.track(call, interrupt):
        async with anyio.create_task_group() as tasks:
            watching = anyio.CancelScope()
            tasks.start_soon(notice_leaving, watching)
            try:
                with waiting:
                    async with runtime.requests.lease(call) as lease:
                        watching.cancel()
                        call.result.status = SWITCHED
                        target = Target.of_lease(lease, runtime.config)
                        await link.run(target, path, give_way_when_silent)
            except Refusal as refusal:  # the task group would wrap it
                refusals.append(refusal)
            watching.cancel()
        if refusals:
            call.result.status = refusals[0].status
            call.result.error = refusals[0].code
            raise refusals[0]
    return None


class _Bridge:
    def __init__(self, socket: WebSocket, withheld_keys: Collection[str] = ()) -> None:
        self._socket = socket
        self._headers = Headers(raw=without_keys(socket.headers.raw, withheld_keys))
        self.scope = anyio.CancelScope()
        self.moved_at = time.monotonic()

    async def run(
        self, target: Target, path: str, *watchers: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        socket = self._socket
        query = f"?{socket.url.query}" if socket.url.query else ""
        passed = ("authorization", "x-api-key", "cookie")
        try:
            server = await connect(
                "ws" + target.url.removeprefix("http") + path + query,
                additional_headers={n: self._headers[n] for n in passed if n in self._headers}
                | target.auth,
                subprotocols=socket.scope["subprotocols"] or None,
                max_size=None,
                ping_interval=None,
                proxy=None,
            )
        except (OSError, WebSocketException) as error:
            raise Refusal("model_failed", f"The server refused the websocket: {error}.") from None
        async with server:
            await socket.accept(server.subprotocol)
            with self.scope:
                async with anyio.create_task_group() as tasks:
                    for watcher in watchers:
                        tasks.start_soon(watcher)
                    tasks.start_soon(self._to_client, server)
                    await self._to_server(server)
                    self.scope.cancel()
            code = server.close_code or GOING_AWAY
            with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the client has closed it
                await socket.close({1005: 1000, 1006: SERVER_ERROR}.get(code, code))

    async def _to_server(self, server: ClientConnection) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self.moved_at, text = time.monotonic(), message.get("text")
            with contextlib.suppress(ConnectionClosed):  # `_to_client` hears of it too
                await server.send(message["bytes"] if text is None else text)

    async def _to_client(self, server: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed, WebSocketDisconnect, RuntimeError):
            async for data in server:
                self.moved_at = time.monotonic()
                kind = "text" if isinstance(data, str) else "bytes"
                await self._socket.send({"type": "websocket.send", kind: data})
        self.scope.cancel()
