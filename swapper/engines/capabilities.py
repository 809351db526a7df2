"""What a running server can do with its KV cache, as found by trying it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Lora = tuple[float, ...]  # a scale for each loaded adapter
Fields = Mapping[str, Any]  # of a JSON request
Ability = Literal["tools", "image", "audio", "video"]  # to take these in a chat
RamCache = Literal["off", "on", "stuck on"]  # the last, though swapper has turned it off
CONTINUE_FINAL_MESSAGE: Fields = {"continue_final_message": True, "add_generation_prompt": False}


class EngineError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if it did not answer at all


@dataclass(frozen=True)
class FileSizes:
    """How a slot's file grows while it holds the cells of every token."""

    empty: float
    per_token: float
    has_checkpoints: bool

    def holds_every_token(self, size: int, tokens: int) -> bool:
        return size >= self.empty + self.per_token * tokens


@dataclass(frozen=True)
class Capabilities:
    slots: int
    context: int  # tokens per slot
    pool: int | None  # tokens for all slots together, where they share them
    default_lora: Lora = ()
    rewind_limit: int | None = None  # None: a restored cache serves any prefix that a live one does
    # Set where a file may hold only the last window of a cache that the server takes for whole.
    file_sizes: FileSizes | None = None
    window_reason: str = ""  # of a miss that comes from such a file
    has_window: bool = False  # a live slot then goes back further than its copy
    is_recurrent: bool = False  # in some layers at least, as a hybrid is
    clears_idle_slots: bool = False
    # Where windows share a pool and are saved whole, idle ones leave no room to put one back. The
    # server then refuses a snapshot, and aborts on a checkpoint of its own.
    needs_idle_slots_erased: bool = False
    # Its own store of prompts that have left their slot, which only a restart empties.
    ram_cache: RamCache = "off"
    resumes_streams: bool = False
    continues_replies: bool = False  # given the start of one, it streams the rest
    abilities: frozenset[Ability] = frozenset()
    sleeps_after: int | None = None
    longest_reply: int | None = None
    fingerprint: str = ""  # of its command and files, when it was started
    identity: str = ""  # what the running server adds to that
    props: Any = None  # for those who poll /props while it is not running
    no_snapshots_reason: str | None = None

    @property
    def has_ram_cache(self) -> bool:
        return self.ram_cache != "off" or self.clears_idle_slots

    @property
    def empties_idle_slots(self) -> bool:
        """Whether a request in one slot costs the others their caches."""
        return self.clears_idle_slots or self.needs_idle_slots_erased

    @property
    def goes_back_by_checkpoints(self) -> bool:
        """Whether a change in a prompt may cost more than the tokens that come after it."""
        return self.is_recurrent or self.has_window

    @property
    def needs_ram_cache(self) -> bool:
        """Whether the one slot's checkpoints, which no file holds, can stay in the RAM cache."""
        return self.ram_cache == "on" and self.slots == 1 and self.rewind_limit is not None


class Slots(Protocol):
    """The calls that move caches. A file is named within the folder that the server was given.

    Each raises EngineError.
    """

    async def save(self, slot: int, filename: str) -> tuple[int, int]:
        """Save a slot. Returns the tokens and bytes that the server claims, rightly or not."""

    async def restore(self, slot: int, filename: str) -> None: ...

    async def erase(self, slot: int) -> int: ...

    async def reset(self, slot: int, lora: Lora) -> None:
        """Set the slot's adapter scales and clear its checkpoints, which `erase` leaves."""

    async def move_to_ram_cache(self, lora: Lora) -> None:
        """Empty the only slot into the server's own cache."""

    async def rewind(self, slot: int, tokens: list[int], lora: Lora) -> None:
        """Cut a slot that has checkpoints back to `tokens`, with which it starts."""

    async def extend(self, slot: int, tokens: Sequence[int], lora: Lora) -> None:
        """Leave exactly these tokens in the slot."""

    async def look(self) -> tuple[set[int], dict[int, int]]:
        """The busy slots, and the tokens in each idle one if the server tells them."""

    async def layout(self, request: Fields) -> str:
        """The prompt of a chat request, as the server's template lays it out."""

    async def tokens(self, request: Fields) -> list[int]:
        """The prompt of a chat or completion request, as the server would evaluate it."""

    async def lasting_tokens(self, request: Fields) -> tuple[list[int], int]:
        """A prompt's tokens, and how many of them its next turn will start with."""
