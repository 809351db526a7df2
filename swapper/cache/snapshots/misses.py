"""The cause of a miss, where that lies beyond the slots and snapshots that a server can use."""

from swapper.cache.prompts import shared_length
from swapper.cache.records import is_useful
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.state import Slot
from swapper.cache.snapshots.holdings import Holdings
from swapper.config.types import Model


class Misses:
    """It explains one server's misses, and notes what will cause later ones."""

    def __init__(self, model: Model, holdings: Holdings, *, has_snapshots: bool) -> None:
        self._model = model
        self._holdings = holdings
        self._has_snapshots = has_snapshots

    def explain(self, grant: Grant) -> None:
        """Correct the grant's reason, and note what its request is about to overwrite."""
        plan = grant.placement
        if grant.request.asks.use_cache and grant.pinned and not grant.has_failed_restore:
            grant.reason = self._why_lost(grant) or self._why_unusable(grant) or grant.reason
        goes_on_in_its_slot = plan.match and plan.match.own and plan.match.source is plan.slot
        if not goes_on_in_its_slot:
            self._note_unsaved([plan.slot], self._why_unsaved())

    def note_end(self, slots: list[Slot], *, has_crashed: bool) -> None:
        """The server is ending. Note why each unsaved conversation will miss its cache."""
        if has_crashed:
            self._note_unsaved(slots, "its server ended before its cache was saved")
        else:
            self._note_unsaved(slots, self._why_unsaved())

    def _why_unsaved(self) -> str:
        if not self._has_snapshots:
            return "its slot was taken or its model unloaded, and this model has no snapshots"
        problem = self._holdings.problem(self._holdings.folder_of(self._model))
        return f"its cache could not be saved: {problem}" if problem else ""

    def _note_unsaved(self, slots: list[Slot], cause: str) -> None:
        holdings = self._holdings
        for slot in slots:
            if cause and slot.record and not slot.is_saved:
                holdings.losses.note(holdings.folder_of(self._model), slot.record, cause)

    def _why_lost(self, grant: Grant) -> str:
        """What took the conversation's latest cache, if that was noted."""
        text = grant.request.asks.prompt.text
        folder = self._holdings.folder_of(self._model)
        loss = self._holdings.losses.take(folder, grant.request.scope, text)
        if loss is None:
            return ""
        match = grant.placement.match
        if match is None or not match.own:
            return loss.cause
        is_newer = loss.length > match.shared and loss.is_start_of(text)
        return loss.cause if is_newer else ""

    def _why_unusable(self, grant: Grant) -> str:
        """Why a snapshot that matches more of the prompt can't be used, if there is one."""
        match = grant.placement.match
        if match and not grant.reason:
            return ""
        scope = grant.request.scope
        prompt = grant.request.asks.prompt
        usability = self._holdings.usability
        folder = self._holdings.folder_of(self._model)
        near = self._holdings.index.near_in_any(prompt.text)
        own = (
            s for s in near if s.path.parent == folder or usability.model_of(s) == self._model.id
        )

        best = match.shared if match else 0
        reason = ""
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
                reason = f"its snapshot can't be used, as {cause}"
        return reason
