"""A slot as it was given to one request, and what is in it afterwards."""

import secrets
from dataclasses import dataclass, field

from swapper.cache.records import Record
from swapper.cache.slots.placement import Placement, SlotRequest
from swapper.runtime.calls import Outcome


@dataclass(eq=False)
class Grant:
    placement: Placement
    want: SlotRequest
    pinned: bool
    conversation: str = field(init=False)
    use_cache: bool = field(init=False)

    def __post_init__(self) -> None:
        slot, scope = self.placement.slot, self.want.scope
        self.conversation = self._conversation()
        self.use_cache = not (
            self.pinned and (slot.dirty or (slot.record and slot.record.scope != scope))
        )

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
        if may_not_have_begun and not self.use_cache:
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
