"""llama.cpp's own estimate, by llama-fit-params, which knows every architecture that it runs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from swapper.backends import flags
from swapper.backends.flags import Flags
from swapper.config.units import MIB
from swapper.memory import offload
from swapper.memory.devices import HOST, Device
from swapper.memory.estimate import Estimate, Files, add_companions, from_headers

# It refuses flags that only the server has, so only these are passed on.
_WITH_VALUE = (
    flags.MODEL,
    flags.CONTEXT,
    flags.GPU_LAYERS,
    flags.DEVICE,
    flags.SPLIT_MODE,
    flags.MAIN_GPU,
    flags.TENSOR_SPLIT,
    flags.CPU_MOE_LAYERS,
    flags.KEY_TYPE,
    flags.VALUE_TYPE,
    flags.FLASH_ATTENTION,
    flags.BATCH,
    flags.MICRO_BATCH,
)
_SWITCHES = (flags.CPU_MOE, flags.CACHE_ON_CPU, flags.FULL_WINDOW)
_LINE = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)
TIMEOUT = 20


def ask(files: Files, command: Flags, devices: Sequence[Device]) -> Estimate | None:
    """None where the program is missing, too old, or fails."""
    server = shutil.which(command.program or "", path=command.env.get("PATH"))
    program = server and Path(server).resolve().with_name("llama-fit-params")
    if not program or not os.access(program, os.X_OK):
        return None
    argv = [str(program), "-fitp", "on"]
    for flag in _WITH_VALUE:
        argv += [flag.names[0], value] if (value := command.value(flag)) else []
    argv += [flag.names[0] for flag in _SWITCHES if command.has(flag)]
    if moved := command.values(flags.OVERRIDE_TENSOR):
        argv += ["-ot", ",".join(moved)]
    if files.model.recurrent or not command.shares_pool:  # it has no flag for a shared pool
        argv += ["-np", str(command.slots)]
    try:
        run = subprocess.run(
            argv, env=command.env, capture_output=True, timeout=TIMEOUT, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return read_output(run.stdout.decode(errors="replace"), files, command, devices)


def read_output(
    output: str, files: Files, command: Flags, devices: Sequence[Device]
) -> Estimate | None:
    estimate, visible = Estimate(), offload.visible_gpus(command, devices)
    for name, *figures in _LINE.findall(output):
        weights, cache, buffers = (int(figure) * MIB for figure in figures)
        gpu = offload.named_gpu(name, visible)
        if gpu is None and name == "Host":
            # It counts what is reserved, and most of that is never touched, so never resident.
            touched = from_headers(files, command, ()).parts[HOST].growth
            buffers = estimate.parts[HOST].growth = min(buffers, touched)
        if weights or cache or buffers:
            parts = estimate.parts[gpu.name if gpu else HOST]
            parts.weights += weights
            parts.cache += cache
            parts.buffers += buffers
    return add_companions(estimate, files, command, devices) if estimate.parts else None
