"""swapper doctor. It changes nothing, and calls only the swapper on this machine."""

import errno
import os
import shutil
import socket
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from swapper import __version__
from swapper.cli.client import Client, NotRunning
from swapper.cli.config_commands import fit_warnings
from swapper.cli.configs import source_of
from swapper.cli.output import print_json
from swapper.config.problems import ConfigError
from swapper.config.types import Config
from swapper.config.units import GIB, MIB, format_size
from swapper.config.values import split_address
from swapper.engines import engine_for
from swapper.engines.llama.install import checkup
from swapper.errors import CommandError, Finding, printable
from swapper.models import ollama_store
from swapper.models.catalog import missing_server
from swapper.models.stores import ollama_roots
from swapper.system import hardware, limits, presence, ram_disk, sockets
from swapper.system.storage import (
    cache_home,
    explain,
    hub_cache,
    is_in_missing_home,
    nearest_visible,
    state_home,
)

FEWEST_FILES = 1024
LEAST_DISK = GIB
LEAST_SHARED_MEMORY = 256 * MIB


def run(args: Namespace) -> None:
    config, about_config = _config(args)
    models = config.models.values() if config else ()
    needs_engine = not models or any(engine_for(model).runs_here for model in models)
    findings = [
        *(checkup.findings(hardware.read()) if needs_engine else ()),
        *about_config,
        *_ports(Client(args.url), config or Config()),
        *_folders(config or Config()),
        _open_files(),
    ]
    problems = sum(finding.status == "problem" for finding in findings)
    if args.json:
        print_json({"ok": not problems, "findings": [finding._asdict() for finding in findings]})
    else:
        for finding in findings:
            print(f"{finding.status:8}{finding.check}: {printable(finding.message)}")
            if finding.fix:
                print(f"{'':8}{printable(finding.fix)}")
        print(f"\nProblems to fix: {problems}." if problems else "\nNothing needs fixing.")
    sys.exit(1 if problems else 0)


def _config(args: Namespace) -> tuple[Config | None, list[Finding]]:
    again = "Correct that, and then run `swapper config check`."
    try:
        source = source_of(args)
        config, warnings = source.read()
    except (ConfigError, CommandError) as error:
        return None, [Finding("config", "problem", text, again) for text in str(error).splitlines()]
    except OSError as error:
        return None, [Finding("config", "problem", explain(error), again)]
    where = source.file or "There is no config, so the models on this machine are served"
    found = [Finding("config", "ok", f"{where}. Models: {len(config.models)}.")]
    for text in (*warnings, *fit_warnings(config)):
        kind = source.kind_of(text)
        if kind == "missing program" and not source.file and missing_server():
            continue  # the engine's own finding says so
        if kind == "note":
            found.append(Finding("config", "note", text))
        else:
            found.append(Finding("config", "problem", text, again))
    return config, found


def _ports(client: Client, config: Config) -> Iterator[Finding]:
    try:
        version = client.ask("GET", "/api/status")["version"]
        answers = f"swapper {version} answers at {client.url}"
        if version == __version__:
            yield Finding("port", "ok", f"{answers}.")
        else:
            yield Finding("port", "note", f"{answers}. Restart it to run version {__version__}.")
        return
    except (NotRunning, LookupError, TypeError):
        pass
    except CommandError as error:
        yield Finding("port", "note", str(error))
        return
    if not client.is_local:
        yield Finding(
            "port", "problem", f"No swapper answers at {client.url}.", "Check SWAPPER_URL."
        )
        return
    yield _port(
        "127.0.0.1",
        urlsplit(client.url).port or 80,
        "Stop it, or serve with --listen 127.0.0.1:PORT.",
    )
    if config.ollama.listen:
        host, port = split_address(config.ollama.listen)
        yield _port(host, port, "Stop Ollama, or change ollama.listen.")


def _port(host: str, port: int, fix: str) -> Finding:
    try:
        sockets.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0].lower()
        if error.errno == errno.EADDRINUSE:  # which each system words in its own way
            cause = "address already in use"
        return Finding("port", "problem", f"swapper can't listen on port {port}: {cause}.", fix)
    return Finding("port", "ok", f"Port {port} is free.")


def _folders(config: Config) -> Iterator[Finding]:
    settings = config.snapshot_settings
    yield _folder("state", state_home(), "XDG_STATE_HOME")
    yield _folder("downloads", hub_cache(os.environ), "HF_HOME")
    if config.snapshots:
        yield _folder(
            "snapshots",
            Path(settings.dir).expanduser() if settings.dir else cache_home(),
            "snapshots.dir",
        )
    wants_ram = config.snapshots and settings.memory != 0
    if wants_ram and ram_disk.WHY_NONE:
        yield Finding("folder", "note", f"Snapshots go to the disk, as {ram_disk.WHY_NONE}.")
    elif wants_ram:
        ram = Path(settings.memory_dir).expanduser()
        if not os.access(ram, os.W_OK) or shutil.disk_usage(ram).total < LEAST_SHARED_MEMORY:
            fix = "Enlarge it (in Docker, with --shm-size), or set snapshots.memoryDir."
            yield Finding(
                "folder", "note", f"{ram} is missing or small, so snapshots go to the disk.", fix
            )
    for root in ollama_roots():
        if fix := ollama_store.why_closed(root):
            yield Finding("folder", "note", f"{root} can't be read.", fix)


def _folder(purpose: str, path: Path, setting: str) -> Finding:
    existing = nearest_visible(path)
    if not (os.access(existing, os.R_OK | os.W_OK | os.X_OK) and presence.is_folder(existing)):
        fix = f"Correct {existing}, or set {setting}."
        if is_in_missing_home(path):
            fix = f"This user has no home folder. Set HOME, or {setting}."
        return Finding("folder", "problem", f"{path}, for {purpose}, can't be written.", fix)
    if (free := shutil.disk_usage(existing).free) < LEAST_DISK:
        cause = f"{path}, for {purpose}, has only {format_size(free)} free."
        return Finding("folder", "problem", cause, f"Free some space, or set {setting}.")
    return Finding("folder", "ok", f"{path}, for {purpose}, has {format_size(free)} free.")


def _open_files() -> Finding:
    limit = limits.highest_limit()
    if limit is None or limit >= FEWEST_FILES:
        return Finding("limits", "ok", "The limit of open files is high enough.")
    fix = "Raise it with `ulimit -Hn`, or with LimitNOFILE under systemd."
    return Finding(
        "limits", "problem", f"Only {limit} files may be open, and each request needs one.", fix
    )
