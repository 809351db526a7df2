"""What the text of a command, and of the scripts that it names, gives away. It blocks."""

import contextlib
import re
import shutil
from functools import lru_cache
from pathlib import Path

from swapper.config.command import shell_script
from swapper.config.types import Model
from swapper.system.storage import stamps

LONGEST_SCRIPT = 65536
_ELSEWHERE = re.compile(r"\b(docker|podman|nerdctl|kubectl|toolbox|distrobox)\b(?![-_./])")
_CONTAINER_ENGINE = re.compile(r"(?:/[^\s'\"]*/)?\b(?:docker|podman|nerdctl)\b(?![-_./])")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
# What is only printed, and neither runs a command nor goes to a file or a pipe.
_MESSAGE = re.compile(r"\b(echo|printf) ([^\n;&|`>$]|\$(?!\())*(?=$|[;&]|>&2)", re.MULTILINE)


def text_of(model: Model) -> str:
    """The command, and then the scripts that it runs, less their comments and messages."""
    program = shutil.which(model.cmd[0], path=dict(model.env).get("PATH")) if model.cmd else None
    arguments = (shell_script(model.cmd) or "").split() or model.cmd[1:]
    named = [word for word in arguments if word.endswith((".sh", ".bash"))]
    names = tuple(name for name in (program, *named) if name)
    return _text(model.cmd, names, tuple(stamps(map(Path, names))))


@lru_cache(maxsize=256)
def _text(cmd: tuple[str, ...], names: tuple[str, ...], _stamps: object) -> str:
    return _MESSAGE.sub("", "\n".join([" ".join(cmd), *map(_read, names)]))


def _read(name: str) -> str:
    with contextlib.suppress(OSError), Path(name).open("rb") as file:
        start = file.read(LONGEST_SCRIPT)
        if start.startswith(b"#!") or name.endswith((".sh", ".bash")):
            return _COMMENT.sub("", start.decode(errors="replace"))
    return ""


def starts_container(model: Model) -> bool:
    return _ELSEWHERE.search(_with_compose_apart(text_of(model))) is not None


def container_engine(model: Model) -> str | None:
    """The program through which the command starts a container."""
    found = _CONTAINER_ENGINE.search(_with_compose_apart(text_of(model)))
    return found[0] if found else None


def _with_compose_apart(text: str) -> str:
    return text.replace("-compose", " compose")
