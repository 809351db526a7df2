"""Keeping keys apart in the prefix caches of vLLM and SGLang, which both take a `cache_salt`."""

import contextlib
import re
import secrets

import anyio
import httpx
import msgspec

from swapper.config.types import Model
from swapper.engines.base import Server
from swapper.engines.capabilities import Fields
from swapper.system.hashing import digest

PATIENCE = 5  # seconds for a server to say what it is
_TAKES_SALT = re.compile(r"vllm|sglang", re.IGNORECASE)
_PEPPER = secrets.token_hex()  # such a cache does not outlive swapper


class _Listed(msgspec.Struct):
    owned_by: str = ""


class _Listing(msgspec.Struct):
    data: list[_Listed]


class Salting:
    """For one running server. One of any other kind gets no salt, as it might refuse that."""

    def __init__(self, model: Model, server: Server) -> None:
        self._server = server
        is_named = _TAKES_SALT.search(" ".join([*model.cmd, str(model.park)]))
        self._takes_salt = True if is_named else None  # None until the server has been asked

    async def fields_for(self, owner: str) -> Fields:
        """What to set in this key's request for text."""
        if not owner:
            return {}
        if self._takes_salt is None:
            await self._ask_server()
        return {"cache_salt": digest(_PEPPER, owner)} if self._takes_salt else {}

    async def _ask_server(self) -> None:
        """A script may hide either server, but both give their name as their models' owner."""
        server = self._server
        request = httpx.Request("GET", f"{server.url}/v1/models", headers=server.access.auth)
        owners = []
        try:
            with anyio.move_on_after(PATIENCE), contextlib.suppress(msgspec.DecodeError):
                reply = await server.machine.fetch(request)
                listing = msgspec.json.decode(reply.content, type=_Listing)
                owners = [listed.owned_by for listed in listing.data]
        except httpx.HTTPError:
            return  # it may not be listening yet
        self._takes_salt = any(map(_TAKES_SALT.fullmatch, owners))
