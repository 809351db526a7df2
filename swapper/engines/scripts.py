"""What the text of a command, and of the scripts that it names, gives away. It blocks."""

import contextlib
import re
from functools import lru_cache
from pathlib import Path

from swapper.config.command import shell_script, shell_words
from swapper.config.text import as_utf8
from swapper.config.types import Model
from swapper.system import programs
from swapper.system.shell import program_name
from swapper.system.storage import stamps

LONGEST_SCRIPT = 65536
SUFFIXES = (".sh", ".bash", ".bat", ".cmd", ".ps1")
_END_OF_NAME = r"(?:\.(?i:exe))?\b(?![-_./]|\\\S)"
_ELSEWHERE = re.compile(rf"\b(docker|podman|nerdctl|kubectl|toolbox|distrobox){_END_OF_NAME}")
_CONTAINER_ENGINE = re.compile(rf"(?:/[^\s'\"]*/)?\b(?:docker|podman|nerdctl){_END_OF_NAME}")
_COMMENT = re.compile(r"^\s*(#|::|@?rem\b).*", re.MULTILINE | re.IGNORECASE)
# What is only printed, and neither runs a command nor goes to a file or a pipe.
_MESSAGE = re.compile(
    r"\b(echo|ECHO|printf|Write-Host) ([^\n;&|`>$]|\$(?!\())*(?=$|[;&]|>&2)", re.MULTILINE
)


def text_of(model: Model) -> str:
    """The command, and then the scripts that it runs, less their comments and messages."""
    program = programs.find(model.cmd[0], dict(model.env)) if model.cmd else None
    arguments = (shell_script(model.cmd) or "").split() or shell_words(model.cmd) or model.cmd[1:]
    named = [word for word in arguments if word.lower().endswith(SUFFIXES)]
    names = tuple(name for name in (program, *named) if name)
    return _text(model.cmd, names, tuple(stamps(map(Path, names))))


@lru_cache(maxsize=256)
def _text(cmd: tuple[str, ...], names: tuple[str, ...], _stamps: object) -> str:
    return _MESSAGE.sub("", "\n".join([" ".join(cmd), *map(_read, names)]))


def _read(name: str) -> str:
    with contextlib.suppress(OSError), Path(name).open("rb") as file:
        start = as_utf8(file.read(LONGEST_SCRIPT))
        if start.startswith(b"#!") or name.lower().endswith(SUFFIXES):
            return _COMMENT.sub("", start.decode(errors="replace"))
    return ""


def starts_container(model: Model) -> bool:
    return _ELSEWHERE.search(_with_compose_apart(text_of(model))) is not None


def enters_wsl(model: Model) -> bool:
    """Whether the command itself is `wsl`, or a shell that is told to run that."""
    words = (*model.cmd[:1], *(shell_words(model.cmd) or ()))
    return "wsl" in map(program_name, words)


def container_engine(model: Model) -> str | None:
    """The program through which the command starts a container."""
    found = _CONTAINER_ENGINE.search(_with_compose_apart(text_of(model)))
    return found[0] if found else None


def _with_compose_apart(text: str) -> str:
    return text.replace("-compose", " compose")
