"""One request's way: wait for a lease, pass the bytes, and give the lease back.

It is one raw ASGI response because nothing else cancels a handler whose client has left.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote

import anyio
from starlette.types import Receive, Scope, Send

from swapper.api.dialects.base import Dialect
from swapper.api.guards.access import RawHeaders
from swapper.api.relay.downstream import Downstream
from swapper.api.relay.exchange import Exchange, Overflowed, ReplyFailed
from swapper.api.relay.outbound import Outbound, Target
from swapper.api.relay.piecewise import GaveWay, Job, PiecewiseExchange
from swapper.api.relay.reply import Reply
from swapper.api.relay.resumable import Stream, Streams
from swapper.config.sections import Peer
from swapper.errors import Refusal, internal_error, model_failed
from swapper.runtime import Call, Lease, Runtime

ERROR_DELIVERY_TIMEOUT = 2  # the client may be the one that has stalled
LONGEST_KEEP_ALIVE_GAP = 10
SAFE_IN_A_HEADER = " !#$&'()*+,/:;=?@[]"


async def _within(scope: anyio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
    """Run the work in its own cancel scope.

    Cancelling its task group instead leaves a reference cycle, which keeps the body in memory.
    """
    with scope:
        await work()


class Relay:
    """The ASGI response that passes one request to its model or peer, and the reply back."""

    keeps_alive = True

    def __init__(
        self, runtime: Runtime, streams: Streams, call: Call, outbound: Outbound, peer: Peer | None
    ) -> None:
        self._runtime = runtime
        self._streams = streams
        self._call = call
        self._outbound = outbound
        self._peer = peer
        self._client = anyio.CancelScope()  # cancelled when the client leaves
        self._stream: Stream | None = None
        self._job: Job | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = self._outbound.stream_name
        if name is None or self._is_resumable() is False:
            await self._relay(receive, self._downstream(send))
            return
        self._stream = self._streams.open(name, self._call)
        down = self._downstream(self._stream.recording(send))
        try:
            await self._relay(receive, down)
        finally:
            self._stream.finish()
            if not (down.is_stream and self._is_resumable()):
                self._streams.drop(self._stream)

    def _downstream(self, send: Send) -> Downstream:
        return Downstream(send, self._call, self._outbound.reply_headers, self._report)

    def _is_resumable(self) -> bool | None:
        """Whether its server would go on without the client. None before its first load."""
        if self._peer:
            return False
        model = self._runtime.view.model(self._call.model)
        if model.capabilities is None:
            return False if model.has_loaded else None
        return model.capabilities.resumes_streams

    async def _relay(self, receive: Receive, down: Downstream) -> None:
        """Answer the request, while two other tasks watch the client and the time."""
        interruption = self._call.interruption
        with contextlib.ExitStack() as tracked:
            track = self._runtime.requests.track
            tracked.enter_context(track(self._call, publish=not self._outbound.is_poll))
            async with anyio.create_task_group() as tasks:
                watching = anyio.CancelScope()
                timing = anyio.CancelScope()
                tasks.start_soon(_within, watching, partial(self._notice_disconnect, receive, down))
                tasks.start_soon(_within, timing, partial(self._keep_time, down))
                with self._client, interruption.scope():
                    try:
                        await self._answer(down)
                    except Refusal as refusal:
                        # Its traceback would make a reference cycle, and keep the body in memory.
                        interruption.refusal = refusal.with_traceback(None)
                        refusal.__context__ = None
                    except Exception as error:
                        fault = self._runtime.events.fault("relaying a request", error)
                        interruption.refusal = internal_error(fault)
                if down.ended:  # its client may ask again before these tasks have ended
                    tracked.close()
                watching.cancel()
                timing.cancel()
            if interruption.refusal:
                with anyio.move_on_after(ERROR_DELIVERY_TIMEOUT):
                    await down.fail(interruption.refusal)

    async def _notice_disconnect(self, receive: Receive, down: Downstream) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if self._stream:
            self._stream.has_client = False
        goes_on = self._stream and self._stream.is_listed and self._is_resumable()
        if not down.ended and not goes_on:
            down.note(None, None if down.is_complete else "client_left")
            self._client.cancel()

    async def _keep_time(self, down: Downstream) -> None:
        """Keep a waiting stream alive, and interrupt a reply that has stalled.

        A reply that has not begun has no deadline, as an image job may be silent for 20 minutes.
        """
        dialect = self._outbound.dialect if self._outbound.wants_stream else None
        if dialect and self.keeps_alive:
            await self._show_loading(down, dialect)
            await self._keep_alive(down, dialect)
        while True:
            config = self._runtime.config
            still_for = self._runtime.clock.now() - down.moved_at if down.moved_at else 0
            limit = config.stall_timeout or math.inf
            if still_for >= limit:
                message = f"The reply made no progress for {limit:g} s. See stallTimeout."
                self._call.interruption.interrupt(Refusal("stream_stalled", message))
                return
            gap = min(config.keep_alive_after, LONGEST_KEEP_ALIVE_GAP) if dialect else 0
            await anyio.sleep(min(limit - still_for, gap or math.inf))
            if dialect and gap and down.relaying and down.is_held_back:
                await down.keep_alive(dialect.keep_alive(down.reply_id))

    async def _show_loading(self, down: Downstream, dialect: Dialect) -> None:
        """Tell a queued stream what it waits for, if its model has `sendLoadingState`."""
        call = self._call
        said = ""
        model = self._runtime.config.models.get(call.model)
        while model and model.send_loading_state and self._runtime.view.waits_for_model(call):
            reason = self._runtime.view.waiting_reason(call)
            text = "." if reason == said else f"\nWaiting for {reason}."
            text = text if said else text.lstrip()
            event = dialect.progress(model.id, text, self._runtime.clock.wall())
            if not event:
                return
            await down.keep_alive(event)
            said = reason
            await anyio.sleep(0.5)

    async def _keep_alive(self, down: Downstream, dialect: Dialect) -> None:
        """Send signs of life from `keepAliveAfter` on, until the reply begins."""
        config = self._runtime.config
        patience = config.keep_alive_after
        if not patience:
            return
        sign_of_life, reply_id = dialect.first_keep_alive()
        # It must wake in time to start watching for a stall, too.
        gap = min(patience, LONGEST_KEEP_ALIVE_GAP, config.stall_timeout or patience)
        while not down.relaying:
            left = patience - self._call.age
            if left <= 0:
                down.reply_id = reply_id
                await down.keep_alive(sign_of_life)
                sign_of_life = dialect.keep_alive(reply_id)
            await anyio.sleep(gap if left <= 0 else min(gap, left + 0.002))

    async def _answer(self, down: Downstream) -> None:
        runtime = self._runtime
        if self._peer:
            async with runtime.requests.within_concurrency(self._call):
                exchange = await self._pass_unleased(Target.of_peer(self._peer, runtime), down)
        elif self._outbound.is_poll:
            served = runtime.requests.peek(self._call.model)
            exchange = await self._pass_unleased(Target.of_model(served, runtime.config), down)
        else:
            async with runtime.requests.within_concurrency(self._call):
                exchange = await self._pass_leased(down)
        await exchange.finish()

    async def _pass_unleased(self, target: Target, down: Downstream) -> Exchange:
        """Pass on a request that waits for no turn."""
        self._runtime.requests.bypass(self._call)
        exchange = Exchange(self._outbound, target, down)
        try:
            await exchange.run()
        except ReplyFailed as cut:
            raise self._broken(cut) from None
        return exchange

    async def _pass_leased(self, down: Downstream) -> Exchange:
        """Wait for the model and a slot, and pass the request on.

        After an overflow of the KV pool it goes on alone. If the server has failed before the
        reply began, it is tried once more, with a new lease. So is a request in pieces that has
        given way.
        """
        requests = self._runtime.requests
        alone = False
        has_failed_before = False
        begun = None  # the reply that an overflow has cut
        while True:
            async with requests.lease(self._call, alone=alone) as first:
                lease: Lease | None = first
                while lease:
                    self._granted()
                    exchange = await self._exchange(lease, down, begun)
                    try:
                        await exchange.run()
                        setting = self._outbound.as_setting()
                        if setting and lease.outcome.end == "answered":
                            await lease.keep_setting(setting)
                        return exchange
                    except GaveWay:
                        lease = None
                    except Overflowed:
                        alone = True
                        begun = exchange.reply if down.relaying else None
                        down.hold_back(is_moving=False)
                        lease = await requests.run_alone(lease)
                    except ReplyFailed as cut:
                        failure = await lease.find_failure()
                        lease = None
                        if down.relaying or has_failed_before or (cut.reached and not failure):
                            raise self._broken(cut, failure) from None
                        has_failed_before = True

    async def _exchange(self, lease: Lease, down: Downstream, begun: Reply | None) -> Exchange:
        config = self._runtime.config
        target = Target.of_model(lease, config)
        found = lease.server.capabilities
        if found and lease.server.texts:
            self._job = self._job or await Job.of(self._outbound, found.slots)
            if self._job:
                return PiecewiseExchange(self._outbound, target, down, self._job)
        return Exchange(self._outbound, target, down, begun)

    def _granted(self) -> None:
        """Called when the request has got its model and slot."""

    def _broken(self, cut: ReplyFailed, cause: str | None = None) -> Refusal:
        how = "broke" if cut.reached else "could not be made"
        message = cause or f'The connection to "{self._call.model}" {how}: {cut}.'
        return model_failed(self._call.model, self._runtime.config.redact(message))

    def _report(self) -> RawHeaders:
        """swapper's own headers for the reply."""
        call = self._call
        progress = call.progress
        if progress.node:  # which sends its own
            return []
        waits = (f"{name};dur={seconds * 1000:.1f}" for name, seconds in call.waits().items())
        facts = {
            b"x-swapper-model": call.model,
            b"x-swapper-node": self._runtime.view.node,
            b"server-timing": ", ".join(waits),
            b"x-swapper-slot": progress.slot,
            b"x-swapper-cache": progress.cache,
        }
        known = ((name, str(fact)) for name, fact in facts.items() if fact is not None)
        return [(name, quote(text, SAFE_IN_A_HEADER).strip().encode()) for name, text in known]
