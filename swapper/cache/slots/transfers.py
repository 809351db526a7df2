"""The steps that save, restore and erase slots, taken one at a time. Pure.

What a step does is decided when its turn comes, from what the earlier ones have left.
"""

from collections import deque
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from swapper.cache.prompts import CALL, MEDIA, REASONING, shared_length
from swapper.cache.reasons import Reason
from swapper.cache.records import Record, Scope, Snapshot, ToForget, is_safe
from swapper.cache.slots import messages as m
from swapper.cache.slots.ahead import Bring, Forecast, Keep, Piece
from swapper.cache.slots.grants import Grant
from swapper.cache.slots.state import Cached, Contents, InRamCache, Slot
from swapper.cache.slots.stock import Stock
from swapper.cache.stats import CacheStats
from swapper.engines.capabilities import Capabilities
from swapper.system.hashing import digest

# The server keeps a checkpoint 4 tokens before a prompt's end, so going back 3 costs little.
CHEAP_REWIND = 3
MOST_IN_RAM = 64
LOST = Reason("its snapshot was damaged or could not be kept")

Step = Literal[
    "save",  # unless a snapshot holds it. It takes the next three, as far as they are needed
    "write",
    "write ahead",  # of a swap that may come
    "write spare",  # so that the slot can work ahead
    "extend",  # by a piece of its next turn
    "need spare",  # the slot that worked ahead is given up, so the turn's snapshot counts as saved
    "tokenize",
    "rewind",
    "copy",  # write it as it is, for another slot
    "undo rewind",  # by its whole snapshot, which leaves the slot's checkpoints as they are
    "move to RAM",  # to the server's own cache
    "restore",
    "restore ahead",  # of a request that may come
    "erase",
    "clear",  # erase it, if it may hold another scope's cache
    "check window",
    "reset",
]

_WRITING: tuple[Step, ...] = ("save", "write", "write ahead", "write spare", "copy")


class Transfers:
    def __init__(self, limits: Capabilities, stats: CacheStats) -> None:
        self._limits = limits
        self._stats = stats
        self.stock: Stock | None = None  # at the latest event; None for a server without snapshots
        self.steps: deque[tuple[Step, Slot]] = deque()
        self.miss = Reason()  # why the slot that was last prepared lacks its cache, if so
        self._grant: Grant  # that one
        self.in_ram: deque[InRamCache] = deque(maxlen=MOST_IN_RAM)  # unless the server needed room
        self._doing: tuple[Step, Slot, Contents]  # with what the slot held before
        self._restoring: Record
        self._kept: list[int] = []  # the tokens to rewind to
        self._whole: Record | None = None  # what they were cut from, if that may be put back
        self._next_up: Snapshot | None = None
        self._piece: Piece
        self._ahead: dict[Slot, Record] = {}  # saved ahead, and not yet needed

    @property
    def is_on(self) -> bool:
        return self.stock is not None and self.stock.is_on and not self._stats.never_helps

    @property
    def can_write(self) -> bool:
        return self.is_on and self.stock is not None and self.stock.can_write

    def fits_in_ram(self, tokens: int) -> bool:
        return self.stock is not None and self._stats.room_for(tokens) < self.stock.ram_limit

    @property
    def rewind_limit(self) -> int | None:
        return 0 if self._stats.saves_only_window else self._limits.rewind_limit

    @property
    def can_save_ahead(self) -> bool:
        """Whether slots may be saved ahead of a swap, which is not where a save changes them."""
        return self.is_on and self.rewind_limit is None and not self._limits.file_sizes

    def restore_ahead(self, slot: Slot, snapshot: Snapshot) -> None:
        self._next_up = snapshot
        self.add("restore ahead", [slot])

    def take_step_ahead(self, step: Bring | Keep | Piece) -> None:
        match step:
            case Bring(slot, snapshot):
                self.restore_ahead(slot, snapshot)
            case Keep(slot):
                self.add("write spare", [slot])
            case Piece(slot):
                self._piece = step
                if slot.record is None:  # it may hold another key's cells, or other scales
                    self.add("reset", [slot])
                self.add("extend", [slot])

    def copies_of(self, forecast: Forecast) -> list[Snapshot]:
        near = self._near(forecast.scope, forecast.text) if self.is_on else []
        return [snapshot for snapshot in near if snapshot.record.text == forecast.text]

    def candidates(self, scope: Scope, text: bytes) -> list[Snapshot]:
        found = self._near(scope, text) if self.is_on else []
        if self._stats.whole_replies_fail and any(snapshot.record.rewound for snapshot in found):
            return [s for s in found if s.record.rewound or s.record.ahead]
        return found

    def add(self, step: Step, slots: Iterable[Slot]) -> None:
        self.steps.extend((step, slot) for slot in slots)

    def wipe(self, slots: Iterable[Slot]) -> None:
        """Empty slots. Without snapshots, the server may have no `erase`."""
        self.add("erase" if self.is_on else "reset", slots)

    def prepare(self, grant: Grant) -> None:
        self._grant = grant
        self.miss = Reason()
        plan = grant.placement
        source = plan.match.source if plan.match else plan.slot
        self._next_up = source if isinstance(source, Snapshot) else None
        if self.is_on:
            if isinstance(source, Slot) and source is not plan.slot:
                self.add("copy", [source])
            self.add("save", plan.save)
            self.add("erase", plan.erase)
        if grant.uses_ram_cache and self._leaves_slot(grant):
            self._whole = None
            self.add("undo rewind", [plan.slot])
            self.add("move to RAM", [plan.slot])
        if source is not plan.slot and (self.is_on or isinstance(source, InRamCache)):
            self.add("restore", [plan.slot])
        if self.is_on:
            self.add("clear", [plan.slot])
        self.add("check window", [plan.slot])

    @staticmethod
    def _leaves_slot(grant: Grant) -> bool:
        """By itself, the server moves a prompt out when less than half of it would be kept."""
        plan = grant.placement
        record = grant.placement.slot.record
        if record is None or (plan.match and plan.match.source is not plan.slot):
            return record is not None
        return 2 * shared_length(record.text, grant.request.asks.prompt.text) < len(record.text)

    def begin_next(self) -> m.Action | None:
        """Begin the next step. Returns None if it has nothing to do."""
        step, slot = self.steps.popleft()
        held = slot.contents
        self._doing = step, slot, held
        match step, held:
            case "save", Cached(record) if record.ahead:
                self._do_next(slot, "need spare")
                return self._write_worked_ahead(slot, record)
            case "write ahead", Cached(record) if record.ahead:
                return self._write_worked_ahead(slot, record)
            case "save", Cached(record, is_saved=True) if self._copies(record):
                self._do_next(slot, "need spare")
            case "need spare", Cached(record):
                self._ahead.pop(slot, None)
                answered = self._copy_of(replace(record, ahead=None))
                if answered and answered.is_spare:
                    return m.Touch(answered, record)
            case "save", Cached() if self.is_on:
                self._do_next(slot, "tokenize")
                if not self._must_rewind(held):  # though that write may show that it must
                    self._do_next(slot, "write")
            case (("write" | "copy"), Cached(record)):
                return self._write(slot, record)
            case "write ahead", Cached(record, is_saved=False):
                return self._write(slot, record, is_ahead=True)
            case "write spare", Cached(record):
                return self._write(slot, record, is_ahead=True, is_spare=True)
            case "extend", _:
                return self._extend(slot)
            case "tokenize", Cached(record, request=request) if request and self._must_rewind(held):
                # An image's tokens can't be compared with a later prompt's.
                if not (self._stats.saves_only_window and MEDIA in record.text):
                    return m.Tokenize(request, with_next_turn=True)
            case "rewind", Cached(record):
                slot.contents = "unknown"
                return m.Rewind(slot.id, self._kept, record.scope.lora)
            case "undo rewind", _ if self._whole and (whole := self._copy_of(self._whole)):
                self._restoring = whole.record
                return m.Restore(slot.id, whole, None)
            case "move to RAM", Cached(record):
                self.in_ram.append(InRamCache(record, slot.restored))
                if (found := self._grant.placement.match) and found.source is not slot:
                    slot.contents = "unknown"
                    return m.MoveToRamCache(record.scope.lora)
            case "restore", _:
                return self._restore(slot)
            case "restore ahead", _ if self._next_up:
                return self._restoration(slot, self._next_up)
            case "clear", _ if slot.may_hold_other_than(self._grant.request.scope):
                self._do_next(slot, "erase")
            case "erase", _:
                slot.contents = "unknown"
                return m.Erase(slot.id)
            case "check window", _ if slot.window:
                asks = self._grant.request.asks
                if asks.source and not asks.prompt.media:
                    return m.Tokenize(asks.source, with_next_turn=False)
                self.finish(m.Finished(is_done=False))
            case "reset", _:
                slot.lora = None
                return m.Reset(slot.id, self._limits.default_lora)
        return None

    def finish(self, result: m.Finished) -> None:
        step, slot, before = self._doing
        match step, before, result.is_done:
            case _, Cached(record), True if step in _WRITING and slot.contents is before:
                self._stats.saves_only_window |= result.is_partial
                if not result.count:  # the server has dropped it
                    slot.contents = "empty"
                elif not record.token_digest or result.count == record.tokens:
                    self._mark(replace(record, tokens=result.count), is_saved=result.is_stored)
                if step in ("write ahead", "write spare") and result.is_stored and not record.ahead:
                    self._ahead[slot] = record
            case "extend", _, True:
                self._note_piece(slot)
            case "tokenize", Cached(record), True:
                self._plan_rewind(slot, record, list(result.tokens), result.count)
            case "tokenize", _, False:
                self._do_next(slot, "write")
            case "rewind", Cached(record), True:
                text = record.text[: record.prompt_end]
                kept = self._kept
                check = digest(kept) if self._limits.file_sizes else None
                cut = replace(record, text=text, tokens=len(kept), rewound=True, token_digest=check)
                slot.contents = Cached(cut)
                self._do_next(slot, "write")
            case "undo rewind", _, True:
                slot.contents = Cached(self._restoring, is_saved=True)
            case "undo rewind", _, False if not result.is_untouched:
                slot.contents = "unknown"
            case "move to RAM", _, True:
                slot.contents = "empty"
            case (("restore" | "restore ahead"), _, _):
                self._note_restore(slot, result)
            case "erase", _, True:
                slot.contents = "empty"
                slot.window = None
            # Unless the prompt extends the window, the server goes back into cells that it lacks.
            case "check window", _, _ if window := slot.window:
                if digest(result.tokens[: window.tokens]) != window.token_digest:
                    self.miss = self.miss or Reason(self._limits.window_reason)
                    self._do_next(slot, "erase")
            case "reset", _, True:
                slot.lora = self._limits.default_lora

    def let_go(self) -> None:
        """Drop what only the finished steps needed, as it holds their conversations' text."""
        for name in ("_grant", "_doing", "_restoring", "_piece"):
            vars(self).pop(name, None)
        self._kept = []
        self._whole = None
        self._next_up = None

    def forget(self, to_forget: ToForget) -> None:
        covers = to_forget.covers_record
        self._ahead = {slot: record for slot, record in self._ahead.items() if not covers(record)}
        for kept in [kept for kept in self.in_ram if covers(kept.record)]:
            self.in_ram.remove(kept)

    def _do_next(self, slot: Slot, step: Step) -> None:
        self.steps.appendleft((step, slot))

    def _near(self, scope: Scope, text: bytes) -> list[Snapshot]:
        found = self.stock.near(scope, text) if self.stock else []
        return [s for s in found if is_safe(s.record, s.size, self._limits.file_sizes)]

    def _copies(self, record: Record) -> list[Snapshot]:
        same = (s for s in self._near(record.scope, record.text) if s.record.text == record.text)
        return [s for s in same if bool(s.record.ahead) == bool(record.ahead)]

    def _copy_of(self, record: Record) -> Snapshot | None:
        return next((s for s in self._copies(record) if s.record.rewound == record.rewound), None)

    # Saving

    def _must_rewind(self, held: Cached) -> bool:
        return self.rewind_limit is not None and bool(held.request) and not held.record.rewound

    def _write(
        self, slot: Slot, record: Record, *, is_ahead: bool = False, is_spare: bool = False
    ) -> m.Action | None:
        stats = self._stats
        can_rewind = self.rewind_limit is None
        if stats.saves_only_window and not record.token_digest:
            return None
        if same := self._copy_of(record):
            self._mark(record, is_saved=True)
            if not is_ahead:
                self._ahead.pop(slot, None)
            return m.Touch(same, record)
        # A few new tokens are not worth writing gigabytes to the disk.
        is_cheap = self.fits_in_ram(record.tokens)
        others = self._near(record.scope, record.text) if can_rewind and not is_cheap else []
        kept = max((shared_length(other.record.text, record.text) for other in others), default=0)
        if is_ahead or stats.worth_saving(record.tokens, record.tokens - record.tokens_in(kept)):
            earlier = self._ahead.pop(slot, None)
            if earlier and earlier.serves_edits_beyond(record):
                earlier = None
            return m.Save(
                slot=slot.id,
                record=record,
                can_rewind=can_rewind,
                is_ahead=is_ahead,
                is_spare=is_spare,
                next_up=self._next_up,
                replaces=self._copy_of(earlier) if earlier else None,
            )
        return m.Skip(record, stats.size_of(record.tokens))

    def _write_worked_ahead(self, slot: Slot, record: Record) -> m.Save | None:
        """It goes only to RAM. One that is unfinished is not worth making anybody wait."""
        is_wanted = record.is_all_ahead and self.can_write
        if not is_wanted or self._limits.file_sizes or self._copies(record):
            return None
        return m.Save(slot.id, record, self.rewind_limit is None, is_ahead=True)

    def _mark(self, record: Record, *, is_saved: bool) -> None:
        step, slot, before = self._doing
        assert isinstance(before, Cached)
        is_owed = step == "copy" and self._must_rewind(before)  # its rewound snapshot
        slot.contents = Cached(record, is_saved and not is_owed, before.request)

    def _plan_rewind(self, slot: Slot, record: Record, tokens: list[int], lasting: int) -> None:
        """A restored hybrid cache helps only a prompt that extends it exactly, so save the part
        that will last, and the whole only where the next turn may repeat the reply as it was."""
        least = slot.window.tokens if slot.window else 0
        self._kept = tokens[: max(least, min(lasting, len(tokens) - CHEAP_REWIND))]
        if self._kept:
            self._do_next(slot, "rewind")
        # The server aborts where its slot holds exactly the prompt, as after a one-token reply.
        self._whole = record if record.tokens > len(tokens) + 1 else None
        reply = record.text[record.prompt_end :]
        repeatable = CALL in reply or (lasting == len(tokens) and REASONING not in reply)
        if reply and repeatable and not self._stats.whole_replies_fail:
            self._do_next(slot, "write")

    # Evaluating ahead

    def _extend(self, slot: Slot) -> m.Extend:
        piece = self._piece
        lora = piece.record.scope.lora
        slot.contents = "unknown"
        slot.lora = None
        slot.used = True
        return m.Extend(slot.id, piece.tokens, lora)

    def _note_piece(self, slot: Slot) -> None:
        piece = self._piece
        slot.contents = Cached(piece.record)
        slot.lora = piece.record.scope.lora
        slot.restored = 0

    # Restoring

    def _restore(self, slot: Slot) -> m.Restore | None:
        match = self._grant.placement.match
        assert match
        if isinstance(match.source, InRamCache):
            kept = match.source
            if kept in self.in_ram:
                self.in_ram.remove(kept)
            if not slot.may_hold_other_than(kept.record.scope):
                slot.contents = Cached(kept.record)
                slot.restored = kept.restored
            return None
        source = match.source if isinstance(match.source, Snapshot) else self._copy_of(match.record)
        if source is None:
            self.miss = LOST
            return None
        return self._restoration(slot, source)

    def _restoration(self, slot: Slot, source: Snapshot) -> m.Restore:
        lora = source.record.scope.lora
        self._next_up = None
        # Other scales would drop the restored cache, and old checkpoints would corrupt it.
        must_reset = slot.lora != lora or (slot.used and self._limits.rewind_limit is not None)
        self._restoring = source.record
        return m.Restore(slot.id, source, lora if must_reset else None)

    def _note_restore(self, slot: Slot, result: m.Finished) -> None:
        if result.is_done:
            record = self._restoring
            slot.contents = Cached(record, is_saved=True)
            slot.lora = record.scope.lora
            slot.restored = len(record.text)
            slot.window = record.without_text() if record.token_digest else None
            self._stats.saves_only_window |= slot.window is not None
            return
        self.miss = result.fault or LOST
        if not result.is_untouched:  # a refused restore leaves its cells behind
            slot.contents = "unknown"
            slot.lora = None
