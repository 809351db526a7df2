"""What a node tells the others about itself."""

import msgspec
from msgspec import Struct

from swapper.telemetry.status import DeviceOnNode

VERSION = 2  # of all that nodes send each other; nodes whose versions differ ignore each other
HEARTBEAT = 1.0
SILENT_AFTER = 4.0
FORGOTTEN_AFTER = 60.0


class Offer(Struct, omit_defaults=True):
    """One model on one node."""

    aliases: tuple[str, ...] = ()
    unlisted: bool = False
    state: str = "stopped"
    queued: int = 0
    in_flight: int = 0
    slots: dict[str, int] = {}  # by tag; "" for requests without one
    open: dict[str, int] = {}  # requests, likewise
    memory: dict[str, int] = {}
    fits: bool = True
    eviction_seconds: float = 0  # to drain what it would displace, and to load that again later
    load_seconds: float | None = None
    reply_seconds: float | None = None
    seconds_per_token: float | None = None  # of a prompt
    bytes_per_token: float = 0  # of a snapshot
    identity: str | None = None  # of its weights and settings, once it has run
    hashes: frozenset[int] = frozenset()  # of the prompts whose caches it has
    context: int | None = None  # tokens for one request
    kind: str | None = None

    @property
    def is_loaded(self) -> bool:
        return self.state in ("starting", "ready")


class NodeState(Struct):
    name: str
    url: str
    boot: str = ""  # tells two nodes that were given one name apart
    leaving: bool = False
    memory: dict[str, DeviceOnNode] = {}
    models: dict[str, Offer] = {}
    version: int = VERSION


class Member(Struct):
    """Another node, as this one knows it."""

    state: NodeState
    heard_at: float
    sent: dict[str, int]  # by model, since then
    failed_at: float = -FORGOTTEN_AFTER


class SnapshotQuery(Struct):
    """A request for a snapshot. It goes over HTTP, as NATS is far too slow for those."""

    model: str
    hashes: list[int]  # the best first
    identity: str | None = None  # the taker's, if it knows it
    holder: str = ""  # in a handover: the node to fetch it from


class Forgotten(Struct):
    """A node's answer to being asked to forget."""

    ids: frozenset[str]  # of the conversations that it has forgotten
    failure: str = ""
    left: list[str] = []  # sentences on what other swappers on that machine still have


def encode(state: NodeState) -> bytes:
    return msgspec.msgpack.encode(state)


def decode(data: bytes) -> NodeState:
    """Raises ValueError."""
    if (version := msgspec.msgpack.decode(data, type=_Versioned).version) != VERSION:
        raise ValueError(f"it speaks version {version}, and this node {VERSION}. Upgrade all nodes")
    return msgspec.msgpack.decode(data, type=NodeState)


class _Versioned(Struct):
    version: int
