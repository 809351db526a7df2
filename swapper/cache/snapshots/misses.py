"""The cause of a miss, where that lies beyond the slots and snapshots that a server can use."""

from swapper.cache.prompts import shared_length
from swapper.cache.records import is_useful
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.state import Slot
from swapper.cache.snapshots.store import Store
from swapper.config.types import Model


def why_unsaved(model: Model, store: Store, *, has_snapshots: bool) -> str:
    if not has_snapshots:
        return "its slot was taken or its model unloaded, and this model has no snapshots"
    problem = store.problem(model)
    return f"its cache could not be saved: {problem}" if problem else ""


def note_unsaved(slots: list[Slot], model: Model, store: Store, cause: str) -> None:
    for slot in slots if cause else ():
        if slot.record and not slot.is_saved:
            store.losses.note(store.folder_of(model), slot.record, cause)


def explain(grant: Grant, model: Model, store: Store, *, has_snapshots: bool) -> None:
    """Correct the grant's reason, and note what its request is about to overwrite."""
    request, plan = grant.request, grant.placement
    if request.asks.use_cache and grant.pinned and grant.reason == plan.reason:
        grant.reason = _lost(grant, model, store) or _unusable(grant, model, store) or grant.reason
    if not (plan.match and plan.match.own and plan.match.source is plan.slot):
        note_unsaved(
            [plan.slot], model, store, why_unsaved(model, store, has_snapshots=has_snapshots)
        )


def _lost(grant: Grant, model: Model, store: Store) -> str:
    match, text = grant.placement.match, grant.request.asks.prompt.text
    if (loss := store.losses.take(store.folder_of(model), grant.request.scope, text)) is None:
        return ""
    has_earlier_turn = match and match.own
    is_newer = match and loss.length > match.shared and loss.is_start_of(text)
    return loss.cause if is_newer or not has_earlier_turn else ""


def _unusable(grant: Grant, model: Model, store: Store) -> str:
    match, scope, prompt = grant.placement.match, grant.request.scope, grant.request.asks.prompt
    if match and not grant.reason:
        return ""
    best, reason = match.shared if match else 0, ""
    folder, near = store.folder_of(model), store.index.near_in_any(prompt.text)
    own = (s for s in near if s.path.parent == folder or store.usability.model_of(s) == model.id)
    for snapshot in sorted(own, key=lambda found: -found.used_at):
        record, shared = snapshot.record, shared_length(snapshot.record.text, prompt.text)
        if shared <= best or not is_useful(prompt, shared):
            continue
        cause = store.usability.why_not(snapshot)
        if record.scope.owner != scope.owner:
            # Only one who has the whole prompt learns that a key which has gone once sent it.
            owners = store.usability.owners
            is_gone = owners is not None and record.scope.owner not in owners
            cause = cause if is_gone and shared >= record.prompt_end else ""
        elif record.scope != scope:
            cause = cause or "it was made with other LoRA scales"
        if cause:
            best, reason = shared, f"its snapshot can't be used, as {cause}"
    return reason
