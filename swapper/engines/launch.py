"""From a model's config to the command that is really run."""

import re
import socket
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from swapper.config.macros import PORT, SLOT_DIR
from swapper.config.types import Model
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system import descriptors
from swapper.system.process import Command

DEFAULT_PORTS = (8080, 9931)  # of older and newer builds
# As two arguments, which are joined by NUL, or within a shell's script.
_RAM_CACHE_SIZE = re.compile(
    r"""((?<![^\s\0])(?:(?:-cram|--cache[-_]ram)[\s\0]+|LLAMA_ARG_CACHE_RAM=)["']?)-?\d+"""
)


@dataclass(frozen=True)
class Launch:
    command: Command
    url: str
    health_path: str | None


def uses_slot_dir(model: Model) -> bool:
    return any(SLOT_DIR in text for text in (*model.cmd, *(value for _, value in model.env)))


def no_snapshots_reason(model: Model) -> str | None:
    """Why this command can't have snapshots, as far as that can be told before it runs."""
    server = Flags.of(model)
    if not server.generates:
        return "an embedding or reranking model has no conversations"
    if server.program is None and not uses_slot_dir(model):
        return (
            "the command doesn't run llama-server directly; "
            f"to opt in, pass it --slot-save-path {SLOT_DIR}"
        )
    return None


def plan_launch(
    model: Model,
    port: int,
    slot_dir: Path | None,
    *,
    snapshots: bool,
    keep_idle_slots: bool,
    ram_cache: int | None,
) -> Launch:
    """Settings go by variables where they can, as older builds die of flags that they lack."""

    def fill(text: str) -> str:
        return text.replace(PORT, str(port)).replace(SLOT_DIR, str(slot_dir))

    argv = [fill(word) for word in model.cmd]
    env = {name: fill(value) for name, value in model.env}
    if keep_idle_slots:  # by default each request empties them, which leaves little to save
        env.setdefault(flags.CACHE_IDLE_SLOTS.variable, "0")
    if ram_cache is not None:
        env[flags.CACHE_RAM.variable] = str(ram_cache)
        if flags.mentions_llama(model):  # what the command sets would beat the variable
            argv = _RAM_CACHE_SIZE.sub(rf"\g<1>{ram_cache}", "\0".join(argv)).split("\0")
    if snapshots and Flags.of(model).program is not None:
        argv += [flags.SLOT_SAVE_PATH.names[0], str(slot_dir)]  # the last one given wins
    command = Command(argv, env, [fill(word) for word in model.cmd_stop], model.unload_timeout)
    health = fill(model.check_endpoint).strip()
    return Launch(
        command, fill(model.proxy), None if health == "none" else "/" + health.lstrip("/")
    )


def is_listening(port: int) -> bool:
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            with socket.socket(family) as probe:
                probe.settimeout(0.2)
                if probe.connect_ex((host, port)) == 0:
                    return True
        except OSError:  # no IPv6 here
            continue
    return False


def own_port(model: Model, launch: Launch) -> int | None:
    """The local port that the command itself opens. None if it may lead to a running server."""
    url = urlsplit(launch.url)
    words = (*launch.command.argv, *launch.command.env.values())
    is_named = any(re.search(rf"(?<!\d){url.port}(?!\d)", word) for word in words)
    is_local = url.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    is_default = url.port in DEFAULT_PORTS and Flags.of(model).program is not None
    return url.port if is_local and (is_named or is_default) else None


def _can_bind(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
    except OSError as error:
        return descriptors.ran_out(error)  # then it can't be told, and no other port is better
    return True


def choose_port(preferred: int, taken: Container[int], reserved: Container[int]) -> int:
    """The model's own port if it is free, else the next that no other model counts on."""
    for port in range(preferred, 65536):
        wanted_elsewhere = port in taken or (port != preferred and port in reserved)
        if not wanted_elsewhere and _can_bind(port) and not is_listening(port):
            return port
    return preferred
