"""One request's way: wait for a lease, pass the bytes, and give the lease back.

It is one raw ASGI response because nothing else cancels a handler whose client has left.
"""

import contextlib
import time
from dataclasses import replace
from urllib.parse import quote

import anyio
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from swapper.api.context import context_of
from swapper.api.dialects.keepalive import keep_alives, loading_state
from swapper.api.relay.downstream import Downstream, Headers
from swapper.api.relay.exchange import Cut, Exchange, Outbound, Overflowed, Target
from swapper.api.relay.streams import Stream
from swapper.cache.conversations import Outcome
from swapper.config.types import Model, PeerModel
from swapper.errors import Refusal, internal_error, not_loaded
from swapper.runtime import explain
from swapper.runtime.calls import Call
from swapper.runtime.core import Runtime

ERROR_DELIVERY_TIMEOUT = 2  # the client may be the one that has stalled
LONGEST_KEEP_ALIVE_GAP = 10


def header_text(text: str) -> bytes:
    return quote(text, safe=" !#$&'()*+,/:;=?@[]").strip().encode()


class Relay:
    keeps_alive = True

    def __init__(
        self,
        runtime: Runtime,
        call: Call,
        outbound: Outbound,
        model: Model | PeerModel,
        *,
        is_poll: bool = False,
    ) -> None:
        self._runtime, self._call, self._outbound = runtime, call, outbound
        self._model, self._is_poll = model, is_poll
        self._refusal: Refusal | None = None
        self._work = anyio.CancelScope()
        self._stream: Stream | None = None
        call.interrupt = self._interrupt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, streams = self._outbound.stream_name, context_of(HTTPConnection(scope)).streams
        if name is None or self._is_resumable() is False:
            await self._relay(receive, self._downstream(send))
            return
        self._stream = streams.open(name, self._call)
        down = self._downstream(self._stream.recording(send))
        try:
            await self._relay(receive, down)
        finally:
            self._stream.finish()
            if not (down.is_stream and self._is_resumable()):
                streams.drop(self._stream)

    def _downstream(self, send: Send) -> Downstream:
        return Downstream(send, self._call, self._outbound.path, self._outbound.reply_headers)

    def _is_resumable(self) -> bool | None:
        """Whether its server would go on without the client. None before its first load."""
        if isinstance(self._model, PeerModel):
            return False
        history = self._runtime.histories[self._call.model]
        if history.capabilities is None:
            return False if history.loads else None
        return history.capabilities.resumes_streams

    async def _relay(self, receive: Receive, down: Downstream) -> None:
        with contextlib.ExitStack() as tracked:
            tracked.enter_context(self._runtime.tracking(self._call, publish=not self._is_poll))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._notice_disconnect, receive, down)
                tasks.start_soon(self._keep_time, down)
                with self._work:
                    try:
                        await self._answer(down)
                    except Refusal as refusal:
                        self._refusal = refusal
                    except Exception as error:
                        fault = self._runtime.events.fault("relaying a request", error)
                        self._refusal = internal_error(fault)
                if down.ended:  # its client may ask again before these tasks have ended
                    tracked.close()
                tasks.cancel_scope.cancel()
            if self._refusal:
                with anyio.move_on_after(ERROR_DELIVERY_TIMEOUT):
                    await down.fail(self._refusal)

    def _interrupt(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._work.cancel()

    async def _notice_disconnect(self, receive: Receive, down: Downstream) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if self._stream:
            self._stream.has_client = False
        goes_on = self._stream and self._stream.is_listed and self._is_resumable()
        if not down.ended and not goes_on:
            self._call.error = "client_left"
            self._work.cancel()

    async def _keep_time(self, down: Downstream) -> None:
        if self._outbound.wants_stream and self.keeps_alive:
            await self._show_loading(down)
            await self._keep_alive(down)
        while limit := self._runtime.config.stall_timeout:
            still_for = time.monotonic() - down.moved_at if down.moved_at else 0
            if still_for >= limit:
                message = f"The reply made no progress for {limit:g} s. See stallTimeout."
                self._interrupt(Refusal("stream_stalled", message))
                return
            await anyio.sleep(limit - still_for)

    async def _show_loading(self, down: Downstream) -> None:
        model, call, said = self._model, self._call, ""
        if (
            isinstance(model, Model)
            and model.send_loading_state
            and self._outbound.dialect == "chat"
        ):
            while call.phase == "queued" and not down.relaying:
                reason = explain.waiting_reason(call, self._runtime.scheduler)
                text = "." if reason == said else f"\nWaiting for {reason}."
                await down.keep_alive(loading_state(model.id, text if said else text.lstrip()))
                said = reason
                await anyio.sleep(0.5)

    async def _keep_alive(self, down: Downstream) -> None:
        config = self._runtime.config
        if not (patience := config.keep_alive_after):
            return
        # It must wake in time to start watching for a stall, too.
        gap = min(patience, LONGEST_KEEP_ALIVE_GAP, config.stall_timeout or patience)
        signs_of_life = keep_alives(self._outbound.dialect)
        while not down.relaying:
            left = patience - (time.monotonic() - self._call.arrived_at)
            if left <= 0:
                await down.keep_alive(next(signs_of_life))
            await anyio.sleep(gap if left <= 0 else min(gap, left + 0.002))

    async def _answer(self, down: Downstream) -> None:
        runtime, model = self._runtime, self._model
        if isinstance(model, PeerModel):
            exchange = await self._pass_unleased(Target.of_peer(model.peer, runtime.config), down)
        elif not self._is_poll:
            exchange = await self._pass_leased(down)
        elif instance := runtime.serving(model.id):
            exchange = await self._pass_unleased(Target.of_instance(instance, runtime.config), down)
        else:
            raise not_loaded(model.id)
        await exchange.finish()

    async def _pass_unleased(self, target: Target, down: Downstream) -> Exchange:
        call = self._call
        call.phase, call.granted_at, call.alone = "running", time.monotonic(), True
        exchange = Exchange(self._outbound, target, call, Outcome(), down, self._report)
        try:
            await exchange.run()
        except Cut as cut:
            raise self._broken(cut) from None
        return exchange

    async def _pass_leased(self, down: Downstream) -> Exchange:
        runtime, call, tried_before = self._runtime, self._call, False
        while True:
            async with runtime.lease(call) as lease:
                self._granted()
                server, grant = lease.instance.server, lease.grant
                use_cache, is_shared = not grant or grant.use_cache, len(lease.instance.owners) > 1
                if call.conversation and (reason := server.why_no_reuse(is_shared=is_shared)):
                    use_cache, call.cache, call.reason = False, "miss", reason
                lora = grant.request.scope.lora if grant else ()
                fields = server.request_fields(call.slot, lora, use_cache=use_cache)
                is_planned = call.slot is not None or not use_cache
                target = Target.of_instance(lease.instance, runtime.config, fields)
                target = replace(target, is_planned=is_planned)
                exchange = Exchange(self._outbound, target, call, lease.outcome, down, self._report)
                try:
                    await exchange.run()
                except Overflowed:
                    call.alone = True
                except Cut as cut:
                    died = await lease.instance.has_failed()
                    if down.relaying or tried_before or (cut.reached and not died):
                        raise self._broken(cut, lease.instance.failure) from None
                    tried_before = True
                else:
                    await server.after_request(self._outbound.path)
                    return exchange

    def _granted(self) -> None:
        """The request has its model and slot."""

    def _broken(self, cut: Cut, cause: str | None = None) -> Refusal:
        how = "broke" if cut.reached else "could not be made"
        message = cause or f'The connection to "{self._call.model}" {how}: {cut}.'
        return Refusal("model_failed", self._runtime.config.redact(message))

    def _report(self) -> Headers:
        call = self._call
        timings = {
            "queue": call.queue_seconds,
            "load": call.load_seconds,
            "restore": call.restore_seconds,
        }
        timing = ", ".join(f"{name};dur={seconds * 1000:.1f}" for name, seconds in timings.items())
        headers = [
            (b"x-swapper-model", header_text(call.model)),
            (b"x-swapper-node", header_text(self._runtime.node)),
            (b"server-timing", timing.encode()),
        ]
        if call.slot is not None:
            headers.append((b"x-swapper-slot", str(call.slot).encode()))
        if call.cache is not None:
            headers.append((b"x-swapper-cache", call.cache.encode()))
        return headers
