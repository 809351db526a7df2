"""The interface to a kind of server, in three stages.

An `Engine` describes a command, its `plan` gives a `Start`, and that `connect`s to a `Server`.
As they stand, the three run any command that answers HTTP. A kind of server claims its commands in
`may_run`, overrides what it knows better, and is listed in `ENGINES`.
"""

import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import httpx

from swapper.config.types import Model
from swapper.engines import common_flags, containers, failures, scripts, visibility
from swapper.engines.access import Access, Keys, try_port
from swapper.engines.capabilities import Ability, Capabilities, EngineError, Fields, Lora, Slots
from swapper.engines.estimator import Estimator
from swapper.engines.launch import Launch, ReadyProcess, Setup, fill_in
from swapper.engines.message_order import Order
from swapper.engines.origin import Origin, Parts
from swapper.engines.settings import Setting
from swapper.engines.texts import Texts
from swapper.system import programs
from swapper.system.devices import Device
from swapper.system.hashing import digest
from swapper.system.machine import Machine

Kind = Literal["chat", "embedding", "reranker", "other"]


@dataclass(frozen=True)
class Size:
    slots: int | None = None
    context: int | None = None
    gpu_layers: int | None = None
    experts_in_ram: int | None = None  # the number of layers whose experts are there
    batch: int | None = None  # the tokens that are evaluated at once


@dataclass(frozen=True)
class About:
    """What a model's files and command say of it."""

    metadata: Mapping[str, Any] = field(default_factory=dict)  # of a GGUF file
    size: int = 0
    modified_at: float = 0
    parameters: int = 0
    quantisation: str = ""
    template: str = ""
    has_projector: bool = False
    sampling: Mapping[str, str] = field(default_factory=dict)  # by Ollama's names


@dataclass(frozen=True)
class Provenance:
    """What has shaped a running server's caches. Its methods may block."""

    engine: "Engine"
    launch: Launch
    capabilities: Capabilities

    def changed_file(self) -> str:
        """A file that may no longer be the one that the server has loaded, if there is one."""
        return "" if self.launch.fingerprint == self.engine.fingerprint() else "one of its files"

    def origin(self) -> Origin:
        """What made the caches. Only servers of equal origin share snapshots. Raises Unseen."""
        server = {"the server": self.capabilities.identity}
        return Origin(self.engine.model.id, self.engine.cache_parts() or {}, server)

    def portable_identity(self) -> str:
        """A hash that is equal on any machine that would make the same caches. Raises Unseen."""
        return self.origin().identity

    def earlier_identities(self, keys: Container[str], *, portable: bool) -> Iterator[str]:
        """The identities of usable snapshots that have no origin, in folders with these `keys`."""
        return iter(())


@dataclass
class Server:
    url: str
    machine: Machine
    access: Access = field(default_factory=Access)
    capabilities: Capabilities | None = None  # None: requests are only relayed to it
    slots: Slots | None = None
    texts: Texts | None = None  # None: requests to embed or rank go to it as they are
    provenance: Provenance | None = None  # needed for snapshots
    shares_streams: bool = False  # it would give a stream to anyone who knows its name
    warning: str = ""  # to follow the model's name, once
    name_in_replies: str = ""

    def request_fields(self, slot: int | None, lora: Lora, *, use_cache: bool) -> Fields:
        """What to set in a request's body, so that it runs as swapper has planned."""
        return {}

    def why_no_reuse(self, *, is_shared: bool) -> str:
        """Why every prompt must be evaluated in full, if so. Several keys make it `is_shared`."""
        return ""

    def how_to_close_port(self) -> str:
        return "Give its server a key of its own, or let it listen only where swapper reaches it"

    def has_overflowed(self, error: str) -> bool:
        """Whether a request failed only for want of room beside the others."""
        return False

    async def refused_orders(self) -> frozenset[Order]:
        """The orders of messages for which the chat template fails, or loses a message."""
        return frozenset()

    async def takes_extra_params(self) -> bool:
        """Whether the server takes `request_fields` for /v1/messages in `extra_params`."""
        return False

    async def apply(self, setting: Setting) -> None:
        """Send the server a setting that an earlier process has accepted. Raises EngineError."""
        headers = dict(self.access.auth)
        if setting.content_type:
            headers["content-type"] = setting.content_type
        url = self.url + setting.path
        try:
            reply = await self.machine.fetch(
                httpx.Request("POST", url, headers=headers, content=setting.body)
            )
        except httpx.HTTPError:
            raise EngineError(f"it did not answer {setting.path}") from None
        if not reply.is_success:
            raise EngineError(f"it gave {reply.status_code}", reply.status_code)
        await self.note_setting(setting)

    async def note_setting(self, setting: Setting) -> None:
        """Take note of a setting that the server has just accepted."""


class Engine:
    """What a model's command tells. From `why_no_snapshots` with doubts on, methods may block."""

    runs_here = False  # as a plain child, and not in a container or behind a script
    can_resize = False
    polled_paths: tuple[str, ...] = ("/metrics",)  # a GET of these doesn't load the model
    slot_route: str | None = None  # the path segment of routes that only swapper may use

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    def may_run(cls, model: Model) -> bool:
        return False

    def is_named(self) -> bool:
        """Whether the command names a server that will have `Capabilities`."""
        return False

    def size(self) -> Size:
        """The server's slots and the context of each, as far as the command shows."""
        return Size(slots=1, context=common_flags.context(self.model))

    def kind(self) -> Kind | None:
        """What the model is for, as far as the command shows."""
        return None

    def resized(self, size: Size) -> Model:
        return self.model

    def gpu_shares(self, devices: Sequence[Device]) -> dict[str, float]:
        """Each GPU's share of a size that the config declares. Empty if all stays in RAM."""
        visible = visibility.visible(common_flags.gpu_variables(self.model), devices)
        used = [gpu for gpu in visible if not gpu.is_unified][: common_flags.gpu_count(self.model)]
        return {gpu.name: 1 / len(used) for gpu in used}

    def explain(self, text: str) -> str:
        """The likeliest cause of a failure."""
        return failures.explain(text, {failures.OUT_OF_MEMORY.pattern: "Free some memory"})

    def how_to_install(self) -> str:
        return "Install it, or give its full path"

    def why_no_snapshots(self, *, with_doubts: bool = False) -> str | None:
        """Why the model will have no snapshots. `with_doubts` adds what a start may show."""
        return "its server can't save slots"

    def may_be_in_container(self) -> bool:
        """Whether the server may be in a container, as another user and out of signals' reach."""
        return scripts.starts_container(self.model)

    def fingerprint(self) -> str:
        """A hash that changes with the command, and with those of its files that are known."""
        return digest(self.model.cmd, self.model.env)

    def earlier_fingerprint(self) -> str:
        """The fingerprint under which an earlier release may have stored the model's figures."""
        return self.fingerprint()

    def cache_parts(self) -> Parts | None:
        """What a snapshot's `Origin` will say of the command. None if only a start can tell."""
        return {"the command": self.fingerprint()}

    def completed(self, size: Size) -> Size:
        """The size that was asked for, with what else must change for it to work."""
        return size

    def weights(self) -> list[Path]:
        return []

    def about(self) -> About:
        return About()

    def abilities(self) -> frozenset[Ability] | None:
        """The model's abilities, if its files show them. A server's `Capabilities` tell better."""
        return None

    def estimator(self, devices: Sequence[Device]) -> Estimator | None:
        return None

    def warnings(self, *, snapshots: bool) -> Iterable[str]:
        """What will go wrong at a start, as far as the command shows."""
        return ()

    def obstacle(self) -> str | None:
        """What is sure to make a start fail. It is asked before any model makes way."""
        if not self.model.cmd:
            return failures.NO_COMMAND
        return self.missing_program()

    def missing_program(self) -> str | None:
        """Why the first word of its command can't be run, if so."""
        name = self.model.cmd[0]
        env = dict(self.model.env)
        if programs.find(name, env):
            return None
        error = programs.why_not_found(name, env)
        return failures.unusable_program(name, error, self.how_to_install())

    def own_port(self) -> int | None:
        """The fixed port that its server will open on this machine."""
        return None if self.model.port else fill_in(self.model, Setup(0)).own_port

    def plan(self, setup: Setup) -> "Start":
        launch = fill_in(self.model, setup)
        command = launch.command
        run = containers.read(command.argv) if self.model.rewrite_container else None
        if run and not run.is_remote({**os.environ, **command.env}):
            command = containers.killable(command, containers.name_for(command))
        key = common_flags.api_key(self.model)
        launch = replace(launch, command=command, fingerprint=self.fingerprint(), key=key)
        return Start(launch, setup)


@dataclass
class Start:
    """One start of a command, from its plan until its server answers."""

    launch: Launch
    setup: Setup

    def hear(self, lines: str) -> bool:
        """Read output during the load. Returns whether the server may be ready now."""
        return "listening" in lines or "running on" in lines

    def will_announce_load(self) -> bool:
        """Whether a line is yet to come that `hear` knows for the end of the load."""
        return False

    def announced_url(self) -> str | None:
        """Where the server has said that it is ready, if that is as good as a health check."""
        return None

    def without_requests(self, lines: str) -> str:
        """The server's output less its quotes of requests, which forgetting could not reach."""
        return lines

    def downloads(self, pid: int) -> dict[Path, int]:
        """The sizes of the files that the server is fetching before it loads. It may block."""
        return {}

    def diagnose(self, output: str, exit_code: int | None) -> failures.Cause | None:
        """Why the load has failed, if that is something which another try could mend."""
        if self.setup.ram_dir and str(self.setup.ram_dir.parent) in output:
            return failures.MountRefused()
        return failures.shortage_in(output, exit_code)

    async def connect(self, started: ReadyProcess) -> Server:
        """Find out what the server is, now that it answers. Raises EngineError."""
        return Server(started.url, started.machine)

    async def try_port(self, started: ReadyProcess) -> Access:
        """Test who gets in at the server's own port. Raises EngineError."""
        keys = Keys(own=self.launch.key, has_own=self.launch.key is not None)
        return await try_port(started.machine, started.url, keys)
