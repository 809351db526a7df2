"""Who is asking, and what of swapper's state that one may see. Pure."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from swapper.cache.conversations import Conversation
from swapper.config.sections import ApiKey, Role
from swapper.config.types import Config
from swapper.errors import ASK_AN_ADMIN
from swapper.runtime import Call
from swapper.system.clock import Clock
from swapper.system.hashing import owner_for

Json = dict[str, Any]
_FAILED = f"It has failed. {ASK_AN_ADMIN}"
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

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return cls(owner_for(key.secret), key.name, key.role, key.models)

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
        conversation: Conversation | None = None,
        ttl: float | None = None,
    ) -> Call:
        """The record of one of its requests."""
        return Call(
            model,
            route,
            clock,
            owner=self.owner,
            key_name=self.name,
            is_admins=self.is_admin,
            conversation=conversation,
            ttl=ttl,
        )

    def sees(self, description: Any, model: str) -> Any:
        """What a server or a file says of a model, as this caller may see it."""
        return description if self.is_admin else without_paths(description, model)

    def sees_request(self, record: Json) -> Json:
        return record if self.is_admin else _request_for_user(record)

    def is_valid_under(self, config: Config) -> bool:
        return self in ([*map(Caller.of, config.api_keys.values())] or [Caller()])


NOBODY = Caller(role="user", models=())  # on the routes that need no key


def without_reason(model: Json) -> Json:
    """A reason may name another model, or quote a server's output, and so anybody's text."""
    return model | {"reason": _FAILED if model["state"] == "failed" else ""}


def is_path(text: str) -> bool:
    return _PATH.fullmatch(text) is not None


def without_paths(value: Any, name: str) -> Any:
    """JSON in which the model's name stands in for each text that is a path."""
    if isinstance(value, dict):
        return {k: without_paths(v, name) for k, v in value.items() if k != _CONNECT_CODE}
    if isinstance(value, list):
        return [without_paths(item, name) for item in value]
    return name if isinstance(value, str) and is_path(value) else value


def _request_for_user(record: Json) -> Json:
    """After a colon, the reason for a miss gives details of the machine."""
    return record | {"reason": record["reason"].partition(": ")[0]}


def _model_for_user(model: Json) -> Json:
    snapshots = model["snapshots"]
    return without_reason(model) | {"snapshots": _withholding(snapshots, "reason")}


def _withholding(described: Json, field: str) -> Json:
    return described | {field: _WITHHELD} if described[field] else described


def status_for_user(status: Json, may_use: Callable[[str], bool]) -> Json:
    """With its own models only, and with no path of the machine."""

    def own(models: list[Json]) -> list[Json]:
        return [model for model in models if may_use(model["id"])]

    snapshots = _withholding(status["snapshots"], "problem")
    shown = {
        "models": [_model_for_user(model) for model in own(status["models"])],
        "unusable": {},
        "running": [_request_for_user(record) for record in status["running"]],
        "snapshots": snapshots | {"memory": _withholding(snapshots["memory"], "problem")},
    }
    if "nodes" in status:
        shown["nodes"] = [n | {"url": "", "models": own(n["models"])} for n in status["nodes"]]
    return status | shown
