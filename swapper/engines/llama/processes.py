"""What the system shows of a running llama-server that its command doesn't. It blocks.

All but `open_files` need Linux's /proc, and find nothing elsewhere.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags
from swapper.system.process import family_of

_LIBRARY = re.compile(r" (/.*/lib(?:llama|ggml|mtmd)[^/]*?)(?: \(deleted\))?$", re.MULTILINE)


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="surrogateescape")
    except OSError:
        return ""


def libraries(pids: Iterable[int]) -> list[Path]:
    """llama.cpp's own, which hold nearly all of its code."""
    return sorted({Path(name) for pid in pids for name in _LIBRARY.findall(_read(pid, "maps"))})


def holds_a_model(pid: int) -> bool:
    return bool(libraries([pid])) or ".gguf\n" in _read(pid, "maps")


def open_files(leader: int) -> list[Path]:
    found = []
    for process in family_of(leader):
        with contextlib.suppress(psutil.Error):
            found += [Path(file.path) for file in process.open_files()]
    return found


def in_container(slot_folder: Path) -> tuple[Flags, Path] | None:
    """The server of the container that has this folder mounted, and the way into its files.

    Anyone may read its arguments. Its variables and files need its user's rights.
    """
    mount = re.compile(rf"/{re.escape(slot_folder.name)} /")  # its source, and then its target
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            at, start = flags.server_at(argv := tuple(process.cmdline()))
            if at == 0 and mount.search(_read(process.pid, "mountinfo")):
                entries = (
                    entry.partition("=") for entry in _read(process.pid, "environ").split("\0")
                )
                env = {name: value for name, _, value in entries}
                return Flags(argv[start:], env, None), Path(f"/proc/{process.pid}/root")
    return None
