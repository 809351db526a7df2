"""A running llama-server behind the engine interface."""

import contextlib
from dataclasses import replace
from typing import Any

from swapper.engines.access import Access
from swapper.engines.base import Provenance, Server
from swapper.engines.capabilities import Capabilities, EngineError, Fields, Lora
from swapper.engines.llama import flags
from swapper.engines.llama.command import port_key
from swapper.engines.llama.server.client import LlamaClient, lora_field
from swapper.engines.llama.server.sighting import Sighting
from swapper.engines.llama.server.texts import LlamaTexts
from swapper.engines.message_order import Order
from swapper.engines.settings import LORA_SCALES, Setting

_STUCK_RAM_CACHE = (
    "keeps prompts in RAM that the budget can't limit and that keys would share. "
    "Give its llama-server `--cache-ram 0`."
)


class LlamaServer(Server):
    def __init__(
        self,
        sighting: Sighting,
        client: LlamaClient,
        access: Access,
        found: Capabilities | None,  # None if it could not be asked
        provenance: Provenance | None,
    ) -> None:
        self._client = client
        self._command = sighting.command
        self._model = sighting.plan.model
        self._has_stuck_ram_cache = found is not None and found.ram_cache == "stuck on"
        only_ranks = self._command.has(flags.RERANKING)
        super().__init__(
            url=client.started.url,
            machine=client.started.machine,
            access=access,
            capabilities=found,
            slots=client if found and self._command.generates else None,
            texts=LlamaTexts(client, found.context, only_ranks=only_ranks) if found else None,
            provenance=provenance,
            shares_streams=True,
            warning=_STUCK_RAM_CACHE if self._has_stuck_ram_cache else "",
            name_in_replies=str(found.props.get("model_alias", "")) if found else "",
        )

    def request_fields(self, slot: int | None, lora: Lora, *, use_cache: bool) -> Fields:
        fields: dict[str, Any] = {} if slot is None else {"id_slot": slot}
        if lora:  # leaving them out would change the scales and keep the old cache
            fields["lora"] = lora_field(lora)
        return fields if use_cache else fields | {"cache_prompt": False}

    def why_no_reuse(self, *, is_shared: bool) -> str:
        if self._has_stuck_ram_cache and (is_shared or self._command.has(flags.FULL_WINDOW)):
            return "the server's RAM cache is not safe here. Add `--cache-ram 0` to its command"
        if is_shared and not self.slots:
            return "several keys use it, and swapper does not manage its slots"
        return ""

    def how_to_close_port(self) -> str:
        return port_key.how_to_close(self._model)

    def has_overflowed(self, error: str) -> bool:
        return "Context size has been exceeded" in error

    async def refused_orders(self) -> frozenset[Order]:
        return await self._client.chat.refused_orders() if self.slots else frozenset()

    async def takes_extra_params(self) -> bool:
        return await self._client.chat.takes_extra_params()

    async def note_setting(self, setting: Setting) -> None:
        """Take note of new default scales, which every later request must repeat."""
        if setting.path == LORA_SCALES and self.capabilities:
            with contextlib.suppress(EngineError):
                lora = await self._client.default_lora()
                self.capabilities = replace(self.capabilities, default_lora=lora)
