"""A JSON request as its model's server needs it."""

import contextlib

from swapper.api.dialects import api_of, ollama_media
from swapper.api.dialects.body import Body
from swapper.api.relay.outbound import Outbound
from swapper.api.relay.reply import Reply
from swapper.engines.base import Server
from swapper.engines.capabilities import EngineError, Fields
from swapper.engines.message_order import is_unusual
from swapper.runtime import Lease


async def needs_chat(outbound: Outbound, lease: Lease | None) -> bool:
    """Whether it is sent as the chat request that its dialect makes of it."""
    if not (outbound.chat and outbound.dialect and outbound.dialect.pins_by_chat):
        return outbound.chat is not None
    return bool(lease and lease.must_pin and not await lease.server.takes_extra_params())


async def adapted(body: Body, path: str, lease: Lease, begun: Reply | None, more: Fields) -> bytes:
    """With `begun`, it asks for the rest of that reply. `more` is added to the lease's fields."""
    api = api_of(path)
    server = lease.server
    fields = {**lease.body_fields, **more}
    if not server.capabilities:
        return body.encode(fields)
    body = ollama_media.with_servers_marker(body, server.capabilities.props)
    if is_unusual(api.roles(body)) and (refused := await server.refused_orders()):
        body = api.joined(body, refused)
    if begun:
        reasoning, text = begun.rewind()
        begun.continue_after(sent := await _count(server, reasoning + text))
        body = api.continued(body, reasoning, text) if reasoning or text else body
        asks = lease.call.conversation
        if limit := (asks and asks.max_tokens) or server.capabilities.longest_reply:
            left = max(1, limit - sent)
            body = Body(body.fields | {"max_tokens": left})
            fields = {**fields, "n_predict": left}
    return api.with_fields(body, fields)


async def _count(server: Server, text: str) -> int:
    """A line break takes the tokens that only the start of a text gets."""
    with contextlib.suppress(EngineError):
        if slots := server.slots:
            whole, start = [await slots.tokens({"prompt": f"\n{rest}"}) for rest in (text, "")]
            return len(whole) - len(start)
    return 0
