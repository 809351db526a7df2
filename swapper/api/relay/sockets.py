"""Relaying a websocket."""

import contextlib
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
from swapper.runtime import Call, Runtime
from swapper.system.clock import Clock

GOING_AWAY = 1001
SERVER_ERROR = 1011
SWITCHED = 101  # the status of a socket that has its model


async def bridge(
    runtime: Runtime, socket: WebSocket, model: Model | PeerModel, path: str, *, may_load: bool
) -> None:
    """An open socket counts as a running request. Raises Refusal before it is accepted."""
    if isinstance(model, PeerModel):
        link = _Bridge(socket, runtime.clock, withheld_keys=runtime.config.api_keys)
        return await link.run(Target.of_peer(model.peer, runtime), path, anyio.CancelScope())
    if model.compat.ignore_websockets or model.id == COMFYUI:
        target = Target.of_model(runtime.requests.peek(model.id), runtime.config)
        return await _Bridge(socket, runtime.clock).run(target, path, anyio.CancelScope())
    if not (may_load or runtime.view.model(model.id).is_serving):
        raise not_loaded(model.id)

    call = caller_of(socket).call(model.id, path, runtime.clock)
    with runtime.requests.track(call):
        if refusal := await _run_leased(runtime, socket, call):
            call.result.status = refusal.status
            call.result.error = refusal.code
            raise refusal
    return None


async def _run_leased(runtime: Runtime, socket: WebSocket, call: Call) -> Refusal | None:
    """Returns what the client must be told, if its socket has not been accepted."""
    link = _Bridge(socket, runtime.clock)
    client = anyio.CancelScope()  # cancelled if it leaves while it waits
    watching = anyio.CancelScope()

    async def notice_leaving() -> None:
        with watching:
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
            call.result.error = "client_left"
            client.cancel()

    async def give_way_when_silent() -> None:
        """A page that is merely left open must not keep other models waiting for ever."""
        while limit := runtime.config.stall_timeout:
            await anyio.sleep(min(limit, 1))
            is_wanted_gone = runtime.view.model(call.model).state == "draining"
            if is_wanted_gone and link.silent_for > limit:
                link.close()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(notice_leaving)
        try:
            with client, call.interruption.scope():
                async with runtime.requests.lease(call) as lease:
                    watching.cancel()
                    call.result.status = SWITCHED
                    target = Target.of_model(lease, runtime.config)
                    open_socket = call.interruption.scope()
                    await link.run(target, call.route, open_socket, give_way_when_silent)
                    return None
        except Refusal as refusal:  # the task group would wrap it
            return refusal
        finally:
            watching.cancel()
    return call.interruption.refusal


class _Bridge:
    def __init__(
        self, socket: WebSocket, clock: Clock, withheld_keys: Collection[str] = ()
    ) -> None:
        self._socket = socket
        self._headers = Headers(raw=without_keys(socket.headers.raw, withheld_keys))
        self._clock = clock
        self._moved_at = clock.now()
        self._open = anyio.CancelScope()

    @property
    def silent_for(self) -> float:
        return self._clock.now() - self._moved_at

    def close(self) -> None:
        self._open.cancel()

    async def run(
        self,
        target: Target,
        path: str,
        scope: contextlib.AbstractContextManager[object],
        *watchers: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        """When `scope` is cancelled, the client's socket is closed in good order."""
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
            self._moved_at = self._clock.now()
            with scope, self._open:
                async with anyio.create_task_group() as tasks:
                    for watcher in watchers:
                        tasks.start_soon(watcher)
                    tasks.start_soon(self._to_client, server)
                    await self._to_server(server)
                    self.close()
            code = server.close_code or GOING_AWAY
            with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the client has closed it
                await socket.close({1005: 1000, 1006: SERVER_ERROR}.get(code, code))

    async def _to_server(self, server: ClientConnection) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._moved_at = self._clock.now()
            text = message.get("text")
            with contextlib.suppress(ConnectionClosed):  # `_to_client` hears of it too
                await server.send(message["bytes"] if text is None else text)

    async def _to_client(self, server: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed, WebSocketDisconnect, RuntimeError):
            async for data in server:
                self._moved_at = self._clock.now()
                kind = "text" if isinstance(data, str) else "bytes"
                await self._socket.send({"type": "websocket.send", kind: data})
        self.close()
