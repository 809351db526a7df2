"""The llama-server that a shell or a script has started: found once it runs, and remembered.

The note lets the next start be sized and planned as if the command showed everything. It blocks.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import psutil

from swapper.config.types import Model
from swapper.engines.launch import command_key
from swapper.engines.llama import flags
from swapper.engines.llama.command import processes
from swapper.engines.llama.flags import Flags
from swapper.system import presence, programs
from swapper.system.file_system import make_private_folder
from swapper.system.ports import is_listening_in
from swapper.system.process import family_of
from swapper.system.shell import program_name
from swapper.system.storage import stamps, state_home, write_atomically

VERSION = 1
Stamps = dict[str, tuple[int, ...]]  # by path
_REACHES_LLAMA = re.compile(
    r"(LLAMA|GGML|HF|HUGGINGFACE|CUDA|HSA)_\w+|\w+_VISIBLE_DEVICES|LD_(PRELOAD|LIBRARY_PATH)"
    r"|XDG_(CACHE|CONFIG)_HOME|HOME|(LOCAL)?APPDATA|PROGRAMDATA|USERPROFILE"
)
_SECRETS = (flags.API_KEY, flags.HUB_TOKEN)


class Process(msgspec.Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str

    def flags(self) -> Flags:
        at, start = flags.server_at(self.argv)
        start = start if at == 0 else 1
        env = {k: v for k, v in os.environ.items() if not _REACHES_LLAMA.fullmatch(k)} | self.env
        own = frozenset(name for name, value in self.env.items() if os.environ.get(name) != value)
        found = Flags(self.argv[start:], env, None, self.argv[0], self.argv[1:start], own)
        return found.with_absolute_paths(Path(self.cwd))

    def without(self, added: Mapping[str, str]) -> "Process":
        """The process less the variables that swapper gave it, which differ at each start.

        If the slot folder's didn't get through, that is noted as an empty one.
        """
        env = {name: value for name, value in self.env.items() if added.get(name) != value}
        if (folder := flags.SLOT_SAVE_VARIABLE) in added and folder not in self.env:
            env[folder] = ""
        return Process(self.argv, env, self.cwd)

    def without_argument(self, added: tuple[str, ...]) -> "Process":
        """The process less a flag with its values, which swapper gave it."""
        kept = (group for group in flags.groups(self.argv) if group != added)
        return Process(tuple(word for group in kept for word in group), self.env, self.cwd)


class _Note(msgspec.Struct):
    version: int
    inputs: Stamps  # the wrapper's own files; when one changes, the note no longer holds
    process: Process


def find(leader: int, port: int | None) -> Process | None:
    """The server among a command's processes, unless it sees other files, as in a container."""
    found = []
    for process in family_of(leader):
        with contextlib.suppress(psutil.Error, OSError):
            argv = tuple(process.cmdline())
            is_server = flags.server_at(argv)[0] == 0 or _is_renamed(process, argv, port)
            if is_server and _mounts(process.pid) == _mounts(os.getpid()):
                env = {k: v for k, v in process.environ().items() if _REACHES_LLAMA.fullmatch(k)}
                path = _program(process, argv[0])
                found.append((process, Process((str(path), *argv[1:]), env, process.cwd())))
    if len(found) > 1:
        found = [pair for pair in found if port and is_listening_in([pair[0]], port)]
    return found[0][1] if found else None


def _is_renamed(process: psutil.Process, argv: tuple[str, ...], port: int | None) -> bool:
    """Whether a process is llama-server by another name, and no interpreter with a script."""
    has_flags = bool(argv[1:]) and argv[1].startswith("-") and "python" not in program_name(argv[0])
    if not (port and has_flags and processes.holds_a_model(process.pid)):
        return False
    return is_listening_in([process], port)


def _program(process: psutil.Process, name: str) -> Path:
    return Path(programs.find_as_shell(name, process.environ(), process.cwd()) or process.exe())


def _mounts(pid: int) -> str:
    link = Path(f"/proc/{pid}/ns/mnt")
    return str(link.readlink()) if presence.exists(link.parent) else ""  # only Linux has them


def stamps_of(paths: Sequence[Path]) -> Stamps:
    return dict(zip(map(str, paths), stamps(paths), strict=True))


def changed_files(before: Stamps) -> list[str]:
    now = stamps_of([Path(name) for name in before])
    return [name for name in before if now[name] != before[name]]


def changed_after(files: Stamps, time_ns: int) -> list[str]:
    return [name for name, stamp in files.items() if stamp and stamp[2] > time_ns]


def _path(model: Model) -> Path:
    return state_home() / "wrapped-servers" / f"{command_key(model)}.json"


def remember(model: Model, process: Process, before: Stamps) -> None:
    """Note the server that a command has started. `before` has its files' stamps at the start.

    A file that has changed since is something that the wrapper writes, such as a log.
    """
    outputs = changed_files(before)
    inputs = {name: stamp for name, stamp in before.items() if name not in outputs}
    names = {n for flag in _SECRETS for n in flag.names}
    variables = {f.variable for f in _SECRETS}
    groups = (group for group in flags.groups(process.argv) if group[0] not in names)
    env = {k: v for k, v in process.env.items() if k not in variables}
    kept = Process(tuple(word for group in groups for word in group), env, process.cwd)
    path = _path(model)
    data = msgspec.json.encode(_Note(VERSION, inputs, kept))
    with contextlib.suppress(OSError):  # the learned figures will warn of that folder
        if not presence.exists(path) or path.read_bytes() != data:
            make_private_folder(path.parent)
            write_atomically(path, data)


def recall(model: Model) -> Process | None:
    try:
        note = msgspec.json.decode(_path(model).read_bytes(), type=_Note)
    except (OSError, ValueError):
        return None
    return note.process if note.version == VERSION and not changed_files(note.inputs) else None


def forget(model: Model) -> None:
    with contextlib.suppress(OSError):
        _path(model).unlink()
