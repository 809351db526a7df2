"""Asking llama.cpp about GPUs whose memory no driver tells swapper, such as Apple's and Intel's.

It blocks. A program may take seconds to answer, so its answer is stored for later starts.
"""

import contextlib
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from swapper.config.types import Model
from swapper.engines.llama.command import program
from swapper.engines.llama.flags import Flags
from swapper.engines.llama.install import sight
from swapper.engines.llama.install.sight import Gpu
from swapper.system import adapters, amd, drm, hardware, macos, nvidia, programs
from swapper.system.devices import Device, Unmeasured
from swapper.system.hashing import digest
from swapper.system.storage import cache_home, stamps, write_atomically

MOST_ANSWERS = 16
_DRIVER_VARIABLES = ("LD_", "VK_", "GGML_", "ONEAPI_", "ZE_", "MESA_")


class _Answers(msgspec.Struct):
    version: Literal[1]
    gpus: dict[str, list[Gpu] | None]  # by a hash of all that they depend on, the newest last


def find_unmeasured(models: Iterable[Model]) -> Unmeasured:
    """It asks the models' programs, and then the installed one, until one sees a GPU."""
    if macos.is_apple_silicon():
        return on_a_mac(_listed(models), macos.wired_limit(), psutil.virtual_memory().total)
    if nodes := hardware.unmeasured_nodes():
        measured = [device.name for device in (*nvidia.read(), *amd.read(()))]
        return on_a_pc(_listed(models) or [], nodes, measured)
    return Unmeasured()


def on_a_mac(listed: Sequence[Gpu] | None, wired_limit: int, ram: int) -> Unmeasured:
    """`listed` is None if no program has answered. Pure."""
    if listed == []:
        return Unmeasured(has_fast_gpu=True)
    least_usual = ram * 2 // 3
    working_set = listed[0].total if listed else wired_limit or least_usual
    metal = Device(hardware.METAL, 0, 0, is_unified=True, is_measured=False)
    return Unmeasured((metal,), working_set=working_set, has_fast_gpu=True)


def on_a_pc(
    listed: Sequence[Gpu], nodes: Sequence[drm.Node], measured: Sequence[str]
) -> Unmeasured:
    """`measured` names the GPUs that swapper reads by itself, which are listed too. Pure."""
    unmatched = list(measured)
    gpus = []
    places = {}
    for place, gpu in enumerate(listed):
        name = next((name for name in unmatched if gpu.family and name.startswith(gpu.family)), "")
        if name:
            unmatched.remove(name)
        else:
            name = gpu.name.lower()
            is_unified = _is_integrated(gpu, nodes)
            total = 0 if is_unified else gpu.total
            gpus.append(Device(name, total, 0, is_unified=is_unified, is_measured=False))
        places[name] = place
    has_fast_gpu = any(node.name != drm.INTEL_INTEGRATED for node in nodes)
    return Unmeasured(tuple(gpus), places, has_fast_gpu=has_fast_gpu)


def _is_integrated(gpu: Gpu, nodes: Sequence[drm.Node]) -> bool:
    """llama.cpp doesn't say. Only where there are both kinds must its description tell."""
    kinds = {node.is_integrated for node in nodes}
    if len(kinds) == 1:
        return kinds.pop()
    if gpu.family == "rocm":
        return adapters.is_amd_integrated(gpu.description)
    return gpu.family == "intel" and not drm.INTEL_CARD.search(gpu.description)


def _listed(models: Iterable[Model]) -> list[Gpu] | None:
    found = None
    for server, env in _servers(models):
        gpus = remembered(server, env)
        if gpus:
            return gpus
        if gpus is not None:
            found = gpus
    return found


def _servers(models: Iterable[Model]) -> Iterator[tuple[list[str], Mapping[str, str]]]:
    """Each program once. A command's script is never run, as it might start its model."""
    commands = {c.program: c for c in map(Flags.of, models) if c.program}
    for name, command in commands.items():
        if path := program.binary(name, command.env):
            yield [path, *command.subcommand], command.env
    name, *subcommand = program.installed_server()
    if path := programs.find(name):
        yield [path, *subcommand], os.environ


def remembered(server: Sequence[str], env: Mapping[str, str]) -> list[Gpu] | None:
    """All GPUs that the program can see, even if a variable hides some. None if it fails."""
    env = {name: value for name, value in env.items() if not sight.hides_gpus(name)}
    key = _circumstances(server, env)
    file = cache_home() / "gpus.json"
    answers = {}
    with contextlib.suppress(OSError, ValueError):
        answers = msgspec.json.decode(file.read_bytes(), type=_Answers).gpus
    if key not in answers:
        answer = sight.ask([*server, "--list-devices"], env)
        answers[key] = None if answer.failure else sight.gpus_in(answer.output)
        newest = dict(list(answers.items())[-MOST_ANSWERS:])
        with contextlib.suppress(OSError):  # then the next start asks again
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, msgspec.json.encode(_Answers(1, newest)))
    return answers[key]


def _circumstances(server: Sequence[str], env: Mapping[str, str]) -> str:
    facts = (
        list(server),
        stamps([Path(server[0])]),
        sorted(item for item in env.items() if item[0].startswith(_DRIVER_VARIABLES)),
        hardware.drivers(),
        platform.release(),
        psutil.virtual_memory().total,
        macos.wired_limit(),
    )
    return digest(ascii(facts))  # a path or a variable need not be UTF-8
