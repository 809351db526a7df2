"""The config as frozen values. Each `key(...)` is a key of the file, spelled there in camelCase."""

from dataclasses import MISSING, dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from swapper.config.decoding import key
from swapper.config.macros import PORT
from swapper.config.units import GIB
from swapper.config.values import (
    BudgetSize,
    Command,
    Count,
    InheritedSeconds,
    LogLevel,
    Origin,
    Positive,
    Seconds,
    Secret,
    Size,
    Url,
    Variable,
)


@dataclass(frozen=True, kw_only=True)
class LoraScale:
    id: Count = key(MISSING, "The adapter's position among the model's --lora flags, from 0.")
    scale: float = key(1.0, "How strongly it applies.")


@dataclass(frozen=True, kw_only=True)
class SlotTag:
    slots: tuple[Count, ...] | None = key(None, "The slots that carry the tag. Default: all.")
    lora: tuple[LoraScale, ...] | None = key(None, "Adapter scales for requests with the tag.")


@dataclass(frozen=True, kw_only=True)
class Model:
    id: str = ""
    port: int = field(default=0, compare=False)  # the first choice for ${PORT}; 0 without it

    cmd: Command = key((), "The command that starts the server. No shell is involved.")
    cmd_stop: Command = key((), "Run in place of SIGTERM. ${PID} is the process's id.")
    proxy: Url = key(f"http://localhost:{PORT}", "Where that server listens.")
    env: tuple[Variable, ...] = key((), "NAME=value entries added to its environment.")
    check_endpoint: str = key("/health", "The path that answers 200 once it is ready, or none.")
    aliases: tuple[str, ...] = key((), "Other names for the model. * and ? make a pattern.")
    ttl: InheritedSeconds = key(None, "Unload after this long idle. 0: never. -1: globalTTL.")
    unload_timeout: Seconds = key(0, "Time from SIGTERM to SIGKILL. 0: the global value.")
    macros: dict[str, Any] = key({}, "Macros for this model only.")
    name: str = key("", "A name for listings.")
    description: str = key("", "A description for listings.")
    unlisted: bool = key(False, "Leave it out of /v1/models.")
    vram: Size | dict[str, Size] | None = key(None, "The memory it needs, or a size per device.")
    resident: bool = key(False, "Never unload it to make room for another model.")
    cpu_fallback: bool = key(False, "If it can't fit even alone, put fewer layers on the GPU.")
    slot_tags: dict[str, SlotTag] = key({}, "Slots reserved for requests that carry a tag.")

    @property
    def launch(self) -> tuple[object, ...]:
        """What a running process can't take on without a restart."""
        return self.cmd, self.cmd_stop, self.env, self.proxy, self.check_endpoint

    @property
    def fixed_address(self) -> str | None:
        """Models with the same fixed address can't run together."""
        if PORT in self.proxy:
            return None
        url = urlsplit(self.proxy)
        local = url.hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1", "::")
        return f"{'localhost' if local else url.hostname}:{url.port or url.scheme}"


@dataclass(frozen=True, kw_only=True)
class Snapshots:
    dir: str = key("", "Their folder. Default: $XDG_CACHE_HOME/swapper.")
    max_size: Size = key(20 * GIB, "The most disk space that they may take.")
    ttl: Seconds = key(7 * 86400, "Delete one that has not been used for this long. 0: never.")


@dataclass(frozen=True, kw_only=True)
class Config:
    secrets: frozenset[str] = field(default=frozenset(), repr=False)

    models: dict[str, Model] = key({}, "The models, by the id that clients ask for.")
    macros: dict[str, Any] = key({}, "Values that ${name} stands for.")
    start_port: Positive = key(5800, "The first value of ${PORT}.")
    health_check_timeout: Seconds = key(120, "How long a model may take to load; 15 s at least.")
    global_ttl: Seconds = key(0, "The ttl of models that give none.", name="globalTTL")
    unload_timeout: Seconds = key(10, "Time from SIGTERM to SIGKILL when a model is stopped.")
    log_level: LogLevel = key("info", "The least that is logged: debug, info, warn or error.")
    api_keys: tuple[Secret, ...] = key((), "Keys that clients must present.")

    budget: BudgetSize | dict[str, BudgetSize] | None = key(
        None, "The memory that models may take together: auto, a size, or one of them per device."
    )
    default_model: str = key("", "The model for requests that name none.")
    session_cookie: bool = key(False, "Hand out the cookie swapper_session.")
    snapshots: Snapshots | bool = key(Snapshots(), "Saved KV caches; false turns them off.")
    stall_timeout: Seconds = key(600, "End a stream that has stopped moving for this long.")
    shutdown_timeout: Seconds = key(300, "How long a shutdown waits for running replies.")
    allowed_origins: tuple[Origin, ...] = key((), "Web origins that may call swapper with no key.")
    allowed_hosts: tuple[str, ...] = key((), "Host names by which browsers may reach it.")

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {alias: model.id for model in self.models.values() for alias in model.aliases}

    @cached_property
    def alias_patterns(self) -> list[str]:
        """Longest first, so that `claude-haiku-*` wins over `claude-*`."""
        return sorted((a for a in self.aliases if is_pattern(a)), key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        return text

    def find(self, name: str) -> Model | None:
        """The model with this id, else this alias, else a pattern that matches."""
        if name in self.models:
            return self.models[name]
        if name not in self.aliases:
            name = next((p for p in self.alias_patterns if fnmatchcase(name, p)), name)
        return self.models[self.aliases[name]] if name in self.aliases else None


def is_pattern(alias: str) -> bool:
    return "*" in alias or "?" in alias
