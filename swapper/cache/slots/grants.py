"""A slot as it was given to one request, and what is in it afterwards."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from swapper.cache.records import Record
from swapper.cache.slots.placement import Placement, SlotRequest
from swapper.engines.llama.client import lora_field
from swapper.runtime.calls import Outcome


@dataclass(eq=False)
class Grant:
    placement: Placement
    want: SlotRequest
    pinned: bool
    conversation: str = field(init=False)
    fields: dict[str, Any] = field(init=False)  # to set in the request

    def __post_init__(self) -> None:
        slot, scope = self.placement.slot, self.want.scope
        self.conversation = self._conversation()
        self.fields = {"id_slot": slot.id} if self.pinned else {}
        if scope.lora:  # leaving them out would change the scales and keep the old cache
            self.fields["lora"] = lora_field(scope.lora)
        if self.pinned and (slot.dirty or (slot.record and slot.record.scope != scope)):
            self.fields["cache_prompt"] = False

    def _conversation(self) -> str:
        match, record, session = self.placement.match, self.placement.slot.record, self.want.session
        if match and match.own and match.record.session in (None, session):
            return match.record.conversation
        if record and session and record.session == session:
            return record.conversation
        return secrets.token_hex(4)

    def record_after(self, outcome: Outcome, context: int) -> Record | None:
        """None where it can't be known what the slot holds."""
        slot, want, usage = self.placement.slot, self.want, outcome.usage
        may_not_have_begun = outcome.end != "answered" and not outcome.reply
        if may_not_have_begun and "cache_prompt" in self.fields:
            return None  # another scope's cache may still be there
        if outcome.end == "broken":  # most such errors come before the slot is touched
            return slot.record if may_not_have_begun else None
        if may_not_have_begun and slot.record and slot.record.rewound:
            return None  # to be rewound again, it would have to be evaluated in full
        tokens = usage.reused + usage.evaluated + usage.generated if usage else slot.reserved
        return Record(
            scope=want.scope,
            text=want.prompt.text + outcome.reply,
            prompt_end=len(want.prompt.text),
            tokens=min(tokens, context),
            conversation=self.conversation,
            session=want.session,
            hint=want.hint,
            transient=want.transient,
        )
