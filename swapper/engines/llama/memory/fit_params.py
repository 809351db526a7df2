"""llama.cpp's own estimate, by llama-fit-params, which knows every architecture that it runs."""

import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from subprocess import DEVNULL

from swapper.config.units import MIB
from swapper.engines.estimator import Estimate
from swapper.engines.llama.command import program
from swapper.engines.llama.flags import Flags, Option, normalized
from swapper.engines.llama.memory import offload
from swapper.engines.llama.memory.memory_use import Files, add_companions, context_of, from_headers
from swapper.system import programs
from swapper.system.devices import HOST, Device

# It gets every other flag that it knows, so that one that is new to swapper counts too.
_WITHHELD = re.compile(
    r"-(c|np|kvu|no-kvu|fitp|hf\w*|mu|dr|cl|h)"
    r"|--(ctx-size|parallel|(no-)?kv-unified|fit-print|hf-.*|model-url|docker-repo|rpc|log-.*"
    r"|cache-list|list-devices|help|usage|version|completion-bash)"
)
_LINE = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)
TIMEOUT = 20


def ask(files: Files, command: Flags, devices: Sequence[Device]) -> Estimate | None:
    """The estimate of llama-fit-params. None where that is missing, too old, or fails."""
    argv = _program(command)
    known = program.options_of(argv, command.env) if argv else None
    if not known or "-fitp" not in known:
        return None
    argv += ["-fitp", "on", *shared_flags(command, known)]
    argv += ["-c", str(context_of(command, files.model))]
    if files.model.recurrent or not command.shares_pool:  # it has no flag for a shared pool
        argv += ["-np", str(command.slots)]
    try:
        output = subprocess.check_output(argv, env=command.env, stderr=DEVNULL, timeout=TIMEOUT)
    except (OSError, subprocess.SubprocessError):
        return None
    return read_output(output.decode(errors="replace"), files, command, devices)


def _program(command: Flags) -> list[str]:
    name = command.program or command.shell_program or ""
    server = programs.find(name, command.env)
    if server is None:
        return []
    if command.subcommand:
        return [server, "fit-params"] if command.options else []
    sibling = programs.find(str(Path(server).resolve().with_name("llama-fit-params")))
    return [sibling] if sibling else []


def shared_flags(command: Flags, known: Mapping[str, Option]) -> Iterator[str]:
    """The server's flags, with their values, less those that only the server has."""
    options = {**known, **(command.options or {})}
    words = iter(command.words)
    for name in map(normalized, words):
        values = list(islice(words, options[name].values if name in options else 0))
        if name in known and not _WITHHELD.fullmatch(name):
            yield from (name, *values)


def read_output(
    output: str, files: Files, command: Flags, devices: Sequence[Device]
) -> Estimate | None:
    estimate = Estimate()
    visible = offload.visible_gpus(command, devices)
    for name, *figures in _LINE.findall(output):
        if name.startswith("Meta("):  # several GPUs as one, so it doesn't say what each holds
            return None
        weights, cache, buffers = (int(figure) * MIB for figure in figures)
        gpu = offload.named_gpu(name, visible)
        if gpu is None and name == "Host":
            # It counts what is reserved. Only about a fifth of that is touched, and so resident.
            touched = from_headers(files, command, ()).parts[HOST].growth
            buffers = estimate.parts[HOST].growth = min(buffers, touched)
        if weights or cache or buffers:
            parts = estimate.parts[gpu.name if gpu else HOST]
            parts.weights += weights
            parts.cache += cache
            parts.buffers += buffers
    if list(estimate.parts) == [HOST]:  # it leaves out weights that are repacked for the CPU
        on_host = estimate.parts[HOST]
        whole = sum(files.model.tensors.values())
        on_host.weights = whole if whole - on_host.weights > MIB else on_host.weights
    return add_companions(estimate, files, command, devices) if estimate.parts else None
