"""One request's way: wait for a lease, pass the bytes, and give the lease back.

It is one raw ASGI response because nothing else cancels a handler whose client has left.
"""

import time
from urllib.parse import quote

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from swapper.api.downstream import Downstream, Headers
from swapper.api.upstream import Cut, Outbound, Overflowed, Passage, Target
from swapper.runtime.calls import Call
from swapper.runtime.core import Lease, Runtime
from swapper.runtime.errors import Refusal

ERROR_DELIVERY_TIMEOUT = 2  # the client may be the one that has stalled


def header_text(text: str) -> bytes:
    return quote(text, safe=" !#$&'()*+,/:;=?@[]").strip().encode()


class Relay(Response):
    def __init__(self, runtime: Runtime, call: Call, outbound: Outbound) -> None:
        self._runtime, self._call, self._outbound = runtime, call, outbound
        self._refusal: Refusal | None = None
        self._work = anyio.CancelScope()
        call.interrupt = self._interrupt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        down = Downstream(send, self._call, self._outbound.path)
        with self._runtime.tracking(self._call):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._notice_disconnect, receive, down)
                tasks.start_soon(self._notice_stall, down)
                with self._work:
                    try:
                        await self._answer(down)
                    except Refusal as refusal:
                        self._refusal = refusal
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
        if not down.ended:
            self._call.error = "client_left"
            self._work.cancel()

    async def _notice_stall(self, down: Downstream) -> None:
        while limit := self._runtime.config.stall_timeout:
            still_for = time.monotonic() - down.moved_at if down.moved_at else 0
            if still_for >= limit:
                message = f"The reply made no progress for {limit:g} s. See stallTimeout."
                self._interrupt(Refusal("stream_stalled", message))
                return
            await anyio.sleep(limit - still_for)

    async def _answer(self, down: Downstream) -> None:
        call, tried_before = self._call, False
        while True:
            async with self._runtime.lease(call) as lease:
                target = self._target(lease)
                passage = Passage(self._outbound, target, call, lease.outcome, down, self._report)
                try:
                    await passage.run()
                    break
                except Overflowed:
                    call.alone = True
                except Cut as cut:
                    died = await lease.instance.has_failed()
                    if passage.began or tried_before or (cut.reached and not died):
                        cause = f'The connection to model "{call.model}" broke: {cut}.'
                        raise Refusal("model_failed", lease.instance.failure or cause) from None
                    tried_before = True
        await passage.finish()

    def _target(self, lease: Lease) -> Target:
        server = lease.instance.server
        # Without keys of swapper's own, the server's key is what guards it.
        auth = server.auth if self._runtime.config.api_keys else {}
        fields = lease.grant.fields if lease.grant else {}
        return Target(server.url, auth, fields, is_llama=lease.instance.profile is not None)

    def _report(self) -> Headers:
        call = self._call
        timings = {
            "queue": call.queue_seconds,
            "load": call.load_seconds,
            "restore": call.restore_seconds,
        }
        timing = ", ".join(f"{name};dur={seconds * 1000:.1f}" for name, seconds in timings.items())
        headers = [
            *self._outbound.reply_headers,
            (b"x-swapper-model", header_text(call.model)),
            (b"x-swapper-node", header_text(self._runtime.node)),
            (b"server-timing", timing.encode()),
        ]
        if call.slot is not None:
            headers.append((b"x-swapper-slot", str(call.slot).encode()))
        if call.cache is not None:
            headers.append((b"x-swapper-cache", call.cache.encode()))
        return headers
