"""What a slot or a snapshot holds, and how much of it a prompt can use."""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from swapper.cache.checkpoints import Checkpoints, has_lost_some
from swapper.cache.prompts import ASSISTANT, CALL, Prompt, shared_length
from swapper.engines.capabilities import FileSizes
from swapper.engines.origin import Origin

TierName = Literal["ram", "disk"]
MOST_FAILED_RESTORES = 2  # in a row; a server may also end during one for reasons of its own


class Scope(msgspec.Struct, frozen=True):
    """Caches are shared within a scope only."""

    owner: str = ""  # a digest of the API key
    lora: tuple[float, ...] = ()


class Ahead(msgspec.Struct, frozen=True):
    """What marks a cache that holds its conversation as the next turn will lay it out."""

    fork: int  # the tokens that it shares with the cache of the turn as that was answered
    fork_place: int  # the bytes of its text that those are sure to cover
    tokens: int  # once all has been evaluated
    lacks_reasoning: bool = False  # which the template would keep, if the client sent it back
    is_beside: bool = False  # the cache of the answered turn is in another slot, and not in RAM


class LastTurn(msgspec.Struct, frozen=True):
    """The request that filled a cache. No save, restore, rewind or work ahead changes it."""

    model: str
    at: float  # the wall-clock time of its arrival
    tokens: int | None  # of its prompt and its reply; None if the reply was cut


class Record(msgspec.Struct, frozen=True, weakref=True):
    scope: Scope
    text: bytes  # the prompt, then the reply
    prompt_end: int
    tokens: int
    conversation: str  # swapper's own id for it
    session: str | None = None  # from X-Swapper-Session or the cookie
    hint: str | None = None  # a digest of an id that the client sends for its own reasons
    transient: bool = False  # an editor's completion, which the next keystroke replaces
    rewound: bool = False  # cut back to the part of the prompt that the next turn will share
    # Where its file holds only the model's last window: a prompt must start with these very tokens.
    token_digest: str | None = None
    begun_at: float = 0  # the wall-clock time of its conversation's first request, if known
    checkpoints: Checkpoints | None = None  # None where it needs none, or they are not known
    ahead: Ahead | None = None  # then its text is that of the answered turn. It is never stored
    last_turn: LastTurn | None = None  # None if its release noted none

    @property
    def awaits_tool(self) -> bool:
        """Whether its reply has called a tool, whose result is about to come."""
        return self.text.find(CALL, self.prompt_end) >= 0

    @property
    def is_first_turn(self) -> bool:
        """Whether nothing shows yet that its conversation will go on."""
        has_history = self.text.count(ASSISTANT, 0, self.prompt_end) > 1
        return not (has_history or self.session or self.awaits_tool)

    @property
    def is_all_ahead(self) -> bool:
        """Whether its next turn has been evaluated ahead, and to the end."""
        return self.ahead is not None and self.tokens >= self.ahead.tokens

    def tokens_in(self, length: int) -> int:
        return self.tokens * length // max(1, len(self.text))

    def serves_edits_beyond(self, newer: "Record") -> bool:
        """Whether it has a checkpoint that the server has since dropped, as it had too many."""
        if not self.checkpoints:
            return False
        shared = shared_length(self.text, newer.text)
        return has_lost_some(self.checkpoints, newer.checkpoints, shared)

    def begun_by(self, latest: float) -> "Record":
        """This record with that time for its beginning, if its release noted none."""
        return self if self.begun_at else msgspec.structs.replace(self, begun_at=latest)

    def without_text(self) -> "Record":
        return msgspec.structs.replace(self, text=b"")


ForgottenAt = Callable[[str, str | None, str | None], float]  # by owner, conversation and session


@dataclass(frozen=True)
class ToForget:
    """The conversations that a user wants forgotten."""

    is_owner: Callable[[str], bool]
    name: str | None  # a conversation's id or a session's name; None for all
    forgotten_at: ForgottenAt | None = None  # for wishes from the past, which spare later ones

    def covers(
        self, owner: str, conversation: str | None, session: str | None, begun_at: float
    ) -> bool:
        is_named = self.name is None or self.name in (conversation, session)
        if not (is_named and self.is_owner(owner)):
            return False
        until = self.forgotten_at(owner, conversation, session) if self.forgotten_at else math.inf
        return begun_at < until

    def covers_record(self, record: Record) -> bool:
        return self.covers(record.scope.owner, record.conversation, record.session, record.begun_at)


@dataclass(frozen=True)
class Left:
    """Conversations that were not forgotten, as their snapshots are another swapper's."""

    count: int
    config: str  # that swapper's, if known
    is_running: bool
    folders: list[str]


@dataclass(eq=False)
class Snapshot:
    record: Record
    identity: str
    path: Path  # on the disk, where its file lies or will lie once it has left another tier
    size: int
    used_at: float  # wall-clock time, as it must outlive the process
    checksum: str | None = None  # None until the file has been read back
    origin: Origin | None = None  # None where the release or the node that made it didn't say
    maker: str | None = None  # only in the folders that earlier releases shared
    superseded: bool = False
    is_spare: bool = False  # saved only so that its slot could work ahead, so it needs no disk yet
    failed_restores: int = 0  # in a row
    tier: TierName = "disk"


@dataclass(frozen=True, slots=True)
class Offer:
    """Which snapshots may be restored at one moment."""

    used_since: float = -math.inf  # one that was last used before this Unix time has expired
    withheld: Sequence[Callable[[Record], bool]] = ()  # each tells what is being forgotten

    def includes(self, snapshot: Snapshot) -> bool:
        if snapshot.failed_restores >= MOST_FAILED_RESTORES:
            return False
        return not (self.withholds(snapshot.record) or self.has_expired(snapshot))

    def withholds(self, record: Record) -> bool:
        return any(covers(record) for covers in self.withheld)

    def has_expired(self, snapshot: Snapshot) -> bool:
        return snapshot.used_at < self.used_since


def is_continued(record: Record, text: bytes, shared: int) -> bool:
    """Whether `text` is this conversation's next turn, even if it tells the reply differently."""
    return shared == len(record.text) or record.prompt_end <= min(shared, len(text) - 1)


def is_useful(prompt: Prompt, shared: int) -> bool:
    """llama-server itself ignores a match of under a tenth of the prompt."""
    return shared - prompt.content_start >= max(4, min(32, len(prompt.text) // 10))


def can_restore(record: Record, text: bytes, shared: int, rewind_limit: int | None) -> bool:
    """A hybrid or windowed cache can't be cut back far, unless its file has checkpoints."""
    rewind_limit = 0 if record.token_digest else rewind_limit
    if rewind_limit is None:
        return True
    dropped = len(record.text) - shared
    if rewind_limit:
        return record.tokens_in(dropped) <= rewind_limit
    # The server must evaluate at least one token, and aborts if it has to step back to do so.
    return not dropped and (record.rewound or len(text) > shared)


def is_safe(record: Record, size: int, sizes: FileSizes | None) -> bool:
    """Some servers save only a last window, and later go back into what is missing."""
    return not sizes or bool(record.token_digest) or sizes.holds_every_token(size, record.tokens)


class PrefixIndex:
    """Snapshots in the order of their text, where the longest match is always a neighbour."""

    def __init__(self) -> None:
        self._sorted: list[Snapshot] = []

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._sorted)

    def add(self, snapshot: Snapshot) -> None:
        insort(self._sorted, snapshot, key=_text)

    def remove(self, snapshot: Snapshot) -> None:
        del self._sorted[self._sorted.index(snapshot, self._position(_text(snapshot)))]

    def near(self, text: bytes) -> list[Snapshot]:
        """A few snapshots around the longest match, enough to choose among equally good ones."""
        at = self._position(text)
        return self._sorted[max(0, at - 3) : at + 3]

    def candidates(self, text: bytes) -> list[Snapshot]:
        """The snapshots around the longest match, and the longest that need not be cut back."""
        prefixes = itertools.islice(self.prefixes_of(text), 6)
        return list(dict.fromkeys([*self.near(text), *prefixes]))

    def prefixes_of(self, text: bytes) -> Iterator[Snapshot]:
        """The snapshots whose whole text starts `text`, longest first."""
        at = self._position(text + b"\0") - 1
        while at >= 0:
            snapshot = self._sorted[at]
            shared = shared_length(_text(snapshot), text)
            if shared == len(_text(snapshot)):
                yield snapshot
                at -= 1
            else:
                at = self._position(text[:shared] + b"\0") - 1

    def _position(self, text: bytes) -> int:
        return bisect_left(self._sorted, text, key=_text)


def _text(snapshot: Snapshot) -> bytes:
    return snapshot.record.text
