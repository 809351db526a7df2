"""From a model's config to the command that is really run."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import anyio

from swapper.config.macros import PORT, SLOT_DIR
from swapper.config.types import Model
from swapper.engines.answers import Answers
from swapper.engines.capabilities import Capabilities
from swapper.system.hashing import digest
from swapper.system.machine import Machine
from swapper.system.process import Command
from swapper.system.programs import as_argument


@dataclass(frozen=True)
class Setup:
    """What swapper asks of one start."""

    port: int
    slot_dir: Path | None = None
    ram_dir: Path | None = None  # where links in that folder lead
    snapshots: bool = False
    has_saved: bool = False  # an earlier process of the command has
    can_write: bool = False  # in the snapshots' folder, for now
    is_shared: bool = False  # by several API keys
    spare_ram: int | None = None  # for a cache of the server's own; None with no limit
    skips_warm_up: bool = False
    drops_translation: bool = False  # of Ollama's TEMPLATE, which an earlier process has refused
    is_awaited: bool = False  # by a request, which the server gets as soon as it is ready
    earlier: Capabilities | None = None  # of the model's last process
    answers: Answers = field(default_factory=Answers)  # which this start adds to


@dataclass(frozen=True)
class Launch:
    command: Command
    url: str
    health_path: str | None
    own_port: int | None  # the local port that it opens; None if it may lead to a running server
    fingerprint: str = ""
    key: str | None = None  # for its health check, which may be a route that needs one


@dataclass(frozen=True)
class ReadyProcess:
    """A process whose health check has passed, or that has none."""

    setup: Setup
    launch: Launch
    pid: int
    url: str  # in the form that answered
    patience: float | None  # for any call
    machine: Machine
    fell_silent: anyio.Event  # set when a call has outlasted the patience


def command_key(model: Model) -> str:
    """A hash of the command alone, whatever its port and the state of its files."""
    return digest(model.cmd, model.env)[:16]


def uses_slot_dir(model: Model) -> bool:
    return any(SLOT_DIR in text for text in (*model.cmd, *(value for _, value in model.env)))


def fill_in(model: Model, setup: Setup, default_ports: Container[int] = ()) -> Launch:
    """The command with its macros filled in. Its program may open `default_ports` unasked."""
    slot_dir = setup.slot_dir and as_argument(setup.slot_dir)

    def fill(text: str) -> str:
        return text.replace(PORT, str(setup.port)).replace(SLOT_DIR, str(slot_dir))

    argv = [fill(word) for word in model.cmd]
    env = {name: fill(value) for name, value in model.env}
    url = urlsplit(fill(model.proxy))
    health = fill(model.check_endpoint).strip()
    is_named = any(re.search(rf"(?<!\d){url.port}(?!\d)", word) for word in (*argv, *env.values()))
    is_local = url.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    return Launch(
        Command(argv, env, [fill(word) for word in model.cmd_stop], model.unload_timeout),
        fill(model.proxy),
        None if health == "none" else "/" + health.lstrip("/"),
        url.port if is_local and (is_named or url.port in default_ports) else None,
    )
