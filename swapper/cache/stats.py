"""What one model has taught us about the cost and worth of its cache."""

from collections import deque
from dataclasses import dataclass, field

from swapper.cache.token_counts import TokenCounts
from swapper.config.units import MIB
from swapper.telemetry.rate import Rate

ALWAYS_WORTH_IT = 64 * MIB
GIVE_UP_AFTER = 4  # restores in a row that the server made no use of
SHORTEST_IDLE = 0.5  # seconds before idle slots are saved ahead of a swap


@dataclass
class CacheStats:
    evaluating: Rate = field(default_factory=Rate)  # tokens
    saving: Rate = field(default_factory=Rate)  # bytes
    restoring: Rate = field(default_factory=Rate)  # bytes, with the checksum
    # The tokens and bytes of its latest file of each order of magnitude.
    files: dict[int, tuple[int, int]] = field(default_factory=dict)
    saves: int = 0
    restores: int = 0
    useless_restores: int = 0  # in a row
    whole_replies_fail: bool = False  # a hybrid's template rewrites replies, so don't save them
    saves_only_window: bool = False  # its files lack the cells that a step back would need
    failure: str = ""  # why the last save failed, if it did
    has_missed_ram: bool = False  # a server of it could not write to the RAM tier
    estimated_bytes_per_token: float = 0
    idle_before_saving: float = SHORTEST_IDLE
    reply_lengths: deque[int] = field(default_factory=lambda: deque(maxlen=50))
    token_counts: TokenCounts = field(default_factory=TokenCounts)

    @property
    def never_helps(self) -> bool:
        return self.useless_restores >= GIVE_UP_AFTER

    def note_restore(self, useless: bool, *, rewound: bool) -> None:
        self.useless_restores = self.useless_restores + 1 if useless else 0
        if useless and not rewound:
            self.whole_replies_fail = True

    @property
    def bytes_per_token(self) -> float:
        tokens, size = max(self.files.values(), default=(1, 0))
        return size / tokens

    def note_file(self, tokens: int, size: int) -> None:
        self.files[tokens.bit_length()] = tokens, size

    def size_of(self, tokens: int) -> int:
        """A guess at a snapshot's bytes, from the file that was nearest in length.

        A hybrid's state and checkpoints take as much for ten tokens as for thousands. So a short
        file is scaled up far only once several lengths have shown that size follows tokens.
        """
        if not self.files:
            return 0
        length, size = min(self.files.values(), key=lambda file: abs(file[0] - tokens))
        rates = [size / length for length, size in self.files.values()]
        is_proportional = len(rates) > 1 and max(rates) < 1.25 * min(rates)
        return size * (tokens if is_proportional else min(tokens, 2 * length)) // length

    def room_for(self, tokens: int) -> int:
        """Enough bytes for a snapshot. Cells are known well, checkpoints only by earlier files."""
        cells = int(self.estimated_bytes_per_token * tokens)
        return cells + cells // 50 + 3 * max(0, self.size_of(tokens) - cells) // 2 + 16 * tokens

    def note_delay(self) -> None:
        """A request met a save that was made ahead. Only a swap, which one spares, undoes this."""
        self.idle_before_saving *= 2

    def note_stop(self) -> None:
        """A stop shows that saving ahead pays, so it begins sooner again."""
        self.idle_before_saving = max(SHORTEST_IDLE, self.idle_before_saving / 2)

    def worth_saving(self, tokens: int, at_stake: int) -> bool:
        """Whether a save beats evaluating the `at_stake` tokens that no other snapshot holds."""
        size = self.size_of(tokens)
        evaluate = self.evaluating.time_for(at_stake)
        save = self.saving.time_for(size)
        if size < ALWAYS_WORTH_IT or evaluate is None or save is None:
            return True
        chance = min(1.0, (self.restores + 1) / (self.saves + 1))
        return chance * (evaluate - (self.restoring.time_for(size) or 0)) > save

    def worth_restoring(self, size: int, gained: int, *, needs_saving: bool = False) -> bool:
        evaluate = self.evaluating.time_for(gained)
        restore = self.restoring.time_for(size)
        if size < ALWAYS_WORTH_IT or evaluate is None:
            return True
        save = self.saving.time_for(size) or 0
        return evaluate > (save if restore is None else restore) + (save if needs_saving else 0)

    def generous_reply(self, context: int) -> int:
        """Room for a reply whose request gives no telling limit."""
        return max(2 * max(self.reply_lengths, default=0), min(2048, context // 4))
