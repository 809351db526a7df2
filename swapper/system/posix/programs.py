"""Programs, which the kernel starts whether they are scripts or not."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

HOW_TO_ALLOW = "Run chmod +x on it"
PACKAGE_MANAGER = "brew"
SETTINGS_VARIABLE = "XDG_CONFIG_HOME"


def find(name: str, env: Mapping[str, str] = os.environ) -> str | None:
    """The program's path. With no PATH in `env`, swapper's own counts."""
    return shutil.which(name, path=env.get("PATH"))


def find_as_shell(name: str, env: Mapping[str, str], folder: str) -> str | None:
    """The program that a shell in that folder starts by this name."""
    return str(Path(folder, name)) if "/" in name else find(name, env)


def why_not_found(name: str, env: Mapping[str, str]) -> OSError:
    return (
        PermissionError() if shutil.which(name, os.F_OK, env.get("PATH")) else FileNotFoundError()
    )


def is_script(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(2) == b"#!"


def startable(argv: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the whole environment with which to start a command."""
    return list(argv), dict(env)


def as_argument(folder: Path) -> str:
    return str(folder)


def settings_folders(env: Mapping[str, str]) -> list[Path]:
    """Where a program with this environment finds the machine's settings, and then its user's."""
    own = env.get(SETTINGS_VARIABLE) or Path(env.get("HOME") or Path.home(), ".config")
    return [Path("/etc"), Path(own)]
