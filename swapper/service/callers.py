"""Who is asking, and what of swapper's state that one may see. Pure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from swapper.config.sections import ApiKey, Role
from swapper.config.types import Config
from swapper.system.hashing import owner_for

Json = dict[str, Any]
_FAILED = "It has failed. An admin can read the cause in the log."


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

    def is_valid_under(self, config: Config) -> bool:
        return self in ([*map(Caller.of, config.api_keys.values())] or [Caller()])


NOBODY = Caller(role="user", models=())  # on the routes that need no key


def without_reason(model: Json) -> Json:
    """A reason may name another model, or quote a server's output, and so anybody's text."""
    return model | {"reason": _FAILED if model["state"] == "failed" else ""}


def status_for_user(status: Json, may_use: Callable[[str], bool]) -> Json:
    def own(models: list[Json]) -> list[Json]:
        return [model for model in models if may_use(model["id"])]

    shown = {"models": [*map(without_reason, own(status["models"]))], "unusable": {}}
    if "nodes" in status:
        shown["nodes"] = [n | {"url": "", "models": own(n["models"])} for n in status["nodes"]]
    return status | shown
