"""The cause of a miss, where that lies beyond the slots and snapshots that a server can use."""

from dataclasses import replace
from itertools import islice

from swapper.cache.prompts import shared_length
from swapper.cache.reasons import Reason
from swapper.cache.records import Record, is_useful
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.inquiry import Inquiry
from swapper.cache.slots.reuse import Habits
from swapper.cache.slots.state import Slot
from swapper.cache.snapshots.holdings import Holdings
from swapper.cache.token_counts import TokenCounts
from swapper.config.types import Model

MOST_COMPARED = 6  # of the slots, and of the snapshots
MOST_LOOKED_AT = 64  # of all keys' latest snapshots


class Misses:
    """It explains one server's misses, and notes what will cause later ones."""

    def __init__(self, model: Model, holdings: Holdings, *, has_snapshots: bool) -> None:
        self._model = model
        self._holdings = holdings
        self._has_snapshots = has_snapshots

    def explain(self, grant: Grant, slots: list[Slot], habits: Habits, counts: TokenCounts) -> None:
        """Give the grant its reason or the facts for one, and note what it will overwrite."""
        plan = grant.placement
        has_own = plan.match is not None and plan.match.own
        if grant.request.asks.use_cache and not grant.has_failed_restore:
            if grant.pinned:
                grant.reason = self._why_lost(grant) or self._why_unusable(grant)
            if grant.pinned or has_own:
                grant.inquiry = Inquiry(
                    asks=grant.request.asks,
                    has_key=bool(grant.request.scope.owner),
                    given=plan.match.record if plan.match else None,
                    obstacle=plan.obstacle if grant.pinned else None,
                    others=[] if has_own else self._latest_of_scope(grant, slots),
                    habits=replace(habits, chooses_cache=not grant.pinned),
                    counts=counts,
                )
        goes_on_in_its_slot = plan.match and plan.match.own and plan.match.source is plan.slot
        if not goes_on_in_its_slot:
            self._note_unsaved([plan.slot], self._why_unsaved())

    def note_end(self, slots: list[Slot], *, has_crashed: bool) -> None:
        """The server is ending. Note why each unsaved conversation will miss its cache."""
        if has_crashed:
            self._note_unsaved(slots, Reason("its server ended before its cache was saved"))
        else:
            self._note_unsaved(slots, self._why_unsaved())

    def _latest_of_scope(self, grant: Grant, slots: list[Slot]) -> list[Record]:
        """The caches among which a prompt that matches none of its own may find its former self."""
        scope = grant.request.scope
        by_use = sorted(slots, key=lambda slot: -slot.used_at)
        live = [slot.record for slot in by_use if slot.record and slot.record.scope == scope]
        in_folder = self._holdings.index.in_folder(self._holdings.folder_of(self._model))
        recent = (snapshot.record for snapshot in islice(in_folder, MOST_LOOKED_AT))
        stored = [record for record in recent if record.scope == scope]
        offer = self._holdings.offer()
        latest = live[:MOST_COMPARED] + stored[:MOST_COMPARED]
        return [record for record in latest if not offer.withholds(record)]

    def _why_unsaved(self) -> Reason:
        if not self._has_snapshots:
            return Reason(
                "its slot was taken or its model unloaded, and this model has no snapshots"
            )
        problem = self._holdings.problem(self._holdings.folder_of(self._model))
        return Reason("its cache could not be saved", problem) if problem else Reason()

    def _note_unsaved(self, slots: list[Slot], reason: Reason) -> None:
        holdings = self._holdings
        for slot in slots:
            if reason and slot.record and not slot.is_saved:
                folder = holdings.folder_of(self._model)
                holdings.losses.note(folder, slot.record, reason.cause, reason.detail)

    def _why_lost(self, grant: Grant) -> Reason:
        """What took the conversation's latest cache, if that was noted."""
        text = grant.request.asks.prompt.text
        folder = self._holdings.folder_of(self._model)
        loss = self._holdings.losses.take(folder, grant.request.scope, text)
        if loss is None:
            return Reason()
        match = grant.placement.match
        if match is None or not match.own:
            return loss.reason
        is_newer = loss.length > match.shared and loss.is_start_of(text)
        return loss.reason if is_newer else Reason()

    def _why_unusable(self, grant: Grant) -> Reason:
        """Why a snapshot that matches more of the prompt can't be used, if there is one."""
        match = grant.placement.match
        scope = grant.request.scope
        prompt = grant.request.asks.prompt
        if match and match.shared in (len(match.record.text), len(prompt.text)):
            return Reason()
        usability = self._holdings.usability
        folder = self._holdings.folder_of(self._model)
        near = self._holdings.index.near_in_any(prompt.text)
        own = (
            s for s in near if s.path.parent == folder or usability.model_of(s) == self._model.id
        )

        best = match.shared if match else 0
        reason = Reason()
        for snapshot in sorted(own, key=lambda found: -found.used_at):
            record = snapshot.record
            shared = shared_length(record.text, prompt.text)
            if shared <= best or not is_useful(prompt, shared):
                continue
            cause = usability.why_not(snapshot)
            if record.scope.owner != scope.owner:
                # Only one who has the whole prompt learns that a key which has gone once sent it.
                owners = usability.owners
                is_gone = owners is not None and record.scope.owner not in owners
                if not is_gone or shared < record.prompt_end:
                    continue
            elif record.scope != scope:
                cause = cause or "it was made with other LoRA scales"
            if cause:
                best = shared
                reason = Reason(f"its snapshot can't be used, as {cause}")
        return reason
