"""Who is asking, and what of swapper's state that one may see. Pure."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from swapper.cache.conversations import Conversation
from swapper.config.sections import ApiKey, Role
from swapper.config.types import Config
from swapper.errors import failure_for_users
from swapper.runtime import Call
from swapper.scheduling.callers import Priority
from swapper.system.clock import Clock
from swapper.system.hashing import owner_for
from swapper.telemetry.status import ModelStatus, NodeStatus, SnapshotsStatus, Status

Json = dict[str, Any]
_WITHHELD = "an admin can see why"
# From the root, a drive, a home or the working folder, or any that leads to a model's file.
_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:[\\/]|\\\\)\S.*|[^:]*[\\/].*\.(gguf|safetensors|bin)")
_CONNECT_CODE = "connect_code"  # of llama-server's /props; it gives a way in from anywhere


@dataclass(frozen=True)
class Caller:
    owner: str = ""  # a digest of its key
    name: str = ""
    role: Role = "admin"  # as everybody is where there are no keys
    models: tuple[str, ...] | None = None  # None for all
    priority: Priority | None = None  # the highest that it may ask for; None with no keys
    concurrency: int = 0

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return cls(
            owner=owner_for(key.secret),
            name=key.name,
            role=key.role,
            models=key.models,
            priority=Priority[key.priority.upper()],
            concurrency=key.concurrency or 0,
        )

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    @property
    def only_owner(self) -> str | None:
        """Whose requests it may see, or None for everybody's."""
        return None if self.is_admin else self.owner

    def call(
        self,
        model: str,
        route: str,
        clock: Clock,
        *,
        priority: Priority | None = None,
        is_inference: bool = False,
        takes_slot: bool = False,
        conversation: Conversation | None = None,
        ttl: float | None = None,
    ) -> Call:
        """A new record for a request of this caller."""
        return Call(
            model,
            route,
            clock,
            owner=self.owner,
            key_name=self.name,
            is_admins=self.is_admin,
            priority=priority or self.priority or Priority.NORMAL,
            concurrency=self.concurrency,
            is_inference=is_inference,
            takes_slot=takes_slot,
            conversation=conversation,
            ttl=ttl,
        )

    def sees(self, description: Any, model: str) -> Any:
        """What a server or a file says of a model, as this caller may see it."""
        return description if self.is_admin else without_paths(description, model)

    def sees_request(self, record: Json) -> Json:
        """A finished request's record, as this caller may see it."""
        if self.is_admin:
            return record
        return record | _without_detail(record["reason"], record["reason_detail"])

    def is_valid_under(self, config: Config) -> bool:
        return self in ([*map(Caller.of, config.api_keys.values())] or [Caller()])


NOBODY = Caller(role="user", models=())  # on the routes that need no key


def reason_for_user(model: str, state: str) -> str:
    """A model's true reason may name another model, or quote its output, and so anybody's text."""
    return failure_for_users(model) if state == "failed" else ""


def is_path(text: str) -> bool:
    return _PATH.fullmatch(text) is not None


def without_paths(value: Any, name: str) -> Any:
    """JSON in which the model's name stands in for each text that is a path."""
    if isinstance(value, dict):
        return {k: without_paths(v, name) for k, v in value.items() if k != _CONNECT_CODE}
    if isinstance(value, list):
        return [without_paths(item, name) for item in value]
    return name if isinstance(value, str) and is_path(value) else value


def status_for_user(status: Status, may_use: Callable[[str], bool]) -> Status:
    """The status with only the user's own models, and with no path of the machine."""
    running = [
        replace(record, **_without_detail(record.reason, record.reason_detail))
        for record in status.running
    ]
    shown = replace(
        status,
        models=[_model_for_user(model) for model in status.models if may_use(model.id)],
        unusable={},
        running=running,
        snapshots=_snapshots_for_user(status.snapshots),
        pulls=[],
    )
    if status.nodes:
        return replace(shown, nodes=[_node_for_user(node, may_use) for node in status.nodes])
    return shown


def _without_detail(reason: str, detail: str) -> Json:
    """The fields of a request's reason, less the detail that tells of the machine."""
    cause = reason.removesuffix(f": {detail}") if detail else reason
    return {"reason": cause, "reason_detail": ""}


def _model_for_user(model: ModelStatus) -> ModelStatus:
    snapshots = replace(model.snapshots, reason=_withheld(model.snapshots.reason))
    return replace(model, reason=reason_for_user(model.id, model.state), snapshots=snapshots)


def _snapshots_for_user(snapshots: SnapshotsStatus) -> SnapshotsStatus:
    in_ram = replace(snapshots.memory, problem=_withheld(snapshots.memory.problem))
    return replace(snapshots, problem=_withheld(snapshots.problem), memory=in_ram)


def _node_for_user(node: NodeStatus, may_use: Callable[[str], bool]) -> NodeStatus:
    return replace(node, url="", models=[model for model in node.models if may_use(model.id)])


def _withheld(cause: str) -> str:
    return _WITHHELD if cause else ""
