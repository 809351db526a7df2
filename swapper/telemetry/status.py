"""The status, as /api/status gives it. The API, the metrics and the command line share it.

Sizes are in bytes, durations in seconds, and times are Unix times. A field that is UNSET is left
out of the JSON, and `cli/client.py` must know its name.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from swapper.config.sections import Role

State = Literal["stopped", "starting", "ready", "draining", "parked", "stopping", "failed"]
PullState = Literal["running", "done", "stopped", "failed"]


class DeviceStatus(Struct, frozen=True, kw_only=True):
    budget: int | None  # the device's size, unless it is `limited`
    used: int
    snapshots: int
    total: int | None  # None for a device that only the config names
    limited: bool


class SlotStatus(Struct, frozen=True, kw_only=True):
    id: int
    busy: bool
    tokens: int
    tags: list[str]
    session: str | None


class SnapshotUse(Struct, frozen=True, kw_only=True):
    """Whether a model has snapshots."""

    enabled: bool = True
    reason: str = ""  # why not


class Speed(Struct, frozen=True, kw_only=True):
    """In tokens a second, over a model's recent requests."""

    prompt: float | None = None
    generation: float | None = None


class ModelStatus(Struct, frozen=True, kw_only=True):
    id: str
    local: bool = True  # false for a model that only other nodes have
    aliases: list[str] = []
    state: State = "stopped"
    reason: str = ""
    resident: bool = False
    queued: int = 0
    in_flight: int = 0
    loads: int = 0
    load_progress: float | None = None
    downloaded_bytes: int | None = None
    average_reply_seconds: float | None = None
    load_seconds: float | None = None  # of its last whole load, also before a restart
    speed: Speed = Speed()  # filled in above the runtime
    memory: dict[str, int] = {}
    memory_source: str = "unknown"
    degraded: str = ""
    context: int | None = None
    kind: str | None = None
    slots: list[SlotStatus] = []
    open_port: bool | None = None
    snapshots: SnapshotUse = SnapshotUse()
    nodes: dict[str, str] | UnsetType = UNSET  # in a cluster: its state on each


class WaitingRequest(Struct, frozen=True, kw_only=True):
    id: int
    model: str
    key: str | None
    priority: str
    seconds: float
    waiting_for: str
    turn_of: list[str]  # the other callers whose replies it waits for


class Stages(Struct, frozen=True, kw_only=True):
    """How long a request has spent in each of its stages."""

    queue: float
    load: float
    restore: float
    prompt: float
    generation: float
    total: float


class RequestRecord(Struct, frozen=True, kw_only=True):
    """A running or finished request. It never holds any of the prompt."""

    id: int
    model: str
    key: str | None
    node: str | None  # another node that has served it
    route: str
    is_inference: bool  # and not a load, a poll, or passed through as under /upstream
    started: float
    status: int
    error: str | None
    error_message: str
    waited_for: str
    slot: int | None
    cache: str | None
    reason: str
    reason_detail: str  # the end of `reason` that tells of the machine, and is only for admins
    tokens_reused: int | None
    tokens_evaluated: int | None
    tokens_generated: int | None
    tokens_per_second: float | None
    seconds_saved: float
    tokens_ahead: int  # of those that it reused, the ones that were evaluated ahead
    seconds_loaded_ahead: float  # of its model's load, which a load ahead has spared it
    seconds: Stages


class Difference(Struct, frozen=True, kw_only=True):
    """The text around the place where a prompt left its cache. Only its own key may see it."""

    message: int | None  # from 1; None in the tool definitions, and in a plain prompt
    role: str | None  # "tools" for the tool definitions; None in a plain prompt
    before: str  # in the cache
    after: str  # in the prompt


class FinishedRequest(RequestRecord, frozen=True, kw_only=True):
    """A record as /api/requests gives it."""

    difference: Difference | None


class Totals(Struct, frozen=True, kw_only=True):
    """What has been counted since swapper's start."""

    requests: int = 0
    errors: int = 0
    cancelled: int = 0
    loads: int = 0
    faults: int = 0
    tokens_reused: int = 0
    tokens_evaluated: int = 0
    tokens_generated: int = 0
    seconds_saved: float = 0
    # Work done ahead is no request, so its tokens are not among those that were evaluated.
    tokens_ahead: int = 0
    tokens_ahead_used: int = 0
    seconds_ahead: float = 0  # of evaluating
    loads_ahead: int = 0
    loads_ahead_used: int = 0


class WorkAhead(Struct, frozen=True, kw_only=True):
    """Work that was done while a user read, or a request's use of it."""

    model: str
    action: Literal["evaluated", "tokens_used", "load", "load_used"]
    at: float  # an evaluation's end, and the moment at which a load was decided
    tokens: int = 0
    seconds: float = 0


class RamTierStatus(Struct, frozen=True, kw_only=True):
    count: int
    bytes: int
    max_bytes: int
    problem: str


class SnapshotsStatus(Struct, frozen=True, kw_only=True):
    count: int
    bytes: int  # on the disk
    unusable_count: int
    unusable_bytes: int
    max_bytes: int
    bytes_written: int
    problem: str
    memory: RamTierStatus


class ModelOnNode(Struct, frozen=True, kw_only=True):
    id: str
    state: str
    queued: int
    in_flight: int


class DeviceOnNode(Struct, frozen=True, kw_only=True):
    budget: int
    used: int


class NodeStatus(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    state: Literal["up", "silent", "leaving"]
    memory: dict[str, DeviceOnNode]
    models: list[ModelOnNode]


class KeyStatus(Struct, frozen=True, kw_only=True):
    """The API key with which the status was asked for."""

    name: str | None = None
    role: Role = "admin"


class PullStatus(Struct, frozen=True, kw_only=True):
    name: str
    state: PullState
    bytes: int
    total_bytes: int
    message: str


class CloudStatus(Struct, frozen=True, kw_only=True):
    """Tells Ollama's clients that there are no cloud models."""

    disabled: bool = True
    source: str = "config"


class Status(Struct, frozen=True, kw_only=True):
    version: str
    node: str
    now: float
    paused: bool
    paused_until: float | None
    memory: dict[str, DeviceStatus]
    models: list[ModelStatus]
    unusable: dict[str, str]  # models in a store, each with the reason
    queue: list[WaitingRequest]
    running: list[RequestRecord]
    totals: Totals
    snapshots: SnapshotsStatus
    # The layers above the runtime fill in the rest.
    nodes: list[NodeStatus] | UnsetType = UNSET  # in a cluster
    nats_connected: bool | UnsetType = UNSET  # in a cluster
    key: KeyStatus = KeyStatus()
    pulls: list[PullStatus] = []
    cloud: CloudStatus | UnsetType = UNSET  # only in /api/status, which is a route of Ollama's too


class PauseStatus(Struct, frozen=True, kw_only=True):
    """The reply to /api/pause and /api/resume."""

    paused: bool
    paused_until: float | None
    warning: str


class Session(Struct, frozen=True, kw_only=True):
    """A cached conversation, as /api/sessions lists it."""

    id: str
    session: str | None
    model: str | None
    opening: str | None  # only for its own key
    tokens: int
    tokens_exact: bool
    slot: int | None
    snapshots: int
    bytes: int
    memory_bytes: int
    last_used: float
    unusable: str


class ShownMessage(Struct, frozen=True, kw_only=True):
    """A message of a cached conversation, its tool definitions, or a plain prompt."""

    message: int | None  # as in `Difference`
    role: str | None
    reasoning: str
    text: str
    tool_calls: list[str]  # each a name and its arguments, without white space


class ShownSession(Session, frozen=True, kw_only=True):
    """A cached conversation with its text. Only its own key may see it."""

    messages: list[ShownMessage]
