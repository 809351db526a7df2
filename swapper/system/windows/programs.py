"""Programs, which are told by their extensions, and scripts, which need an interpreter named."""

import os
import re
from collections.abc import Mapping, Sequence
from os.path import isfile
from pathlib import Path, PureWindowsPath

import pywintypes
import win32api

from swapper.system.windows.shell import batch_line

HOW_TO_ALLOW = "Name an .exe, .bat, .cmd or .ps1 file that you may read, or its interpreter first"
PACKAGE_MANAGER = "winget"
SETTINGS_VARIABLE = "APPDATA"
BATCH_VARIABLE = "SWAPPER_BATCH_COMMAND"

_BATCH = (".bat", ".cmd")
_SCRIPTS = (*_BATCH, ".ps1")
_STARTABLE = (".com", ".exe", *_SCRIPTS)


def find(name: str, env: Mapping[str, str] = os.environ) -> str | None:
    """The program's path, by PATH and PATHEXT.

    Unlike `shutil.which`, it runs nothing from the current folder unasked, as with llama-swap and
    PowerShell. The PATH in `env` comes before swapper's own, which is all that llama-swap reads.
    """
    listed = env.get("PATHEXT") or os.environ.get("PATHEXT") or ".com;.exe;.bat;.cmd"
    names = [name + ending for ending in ("", *listed.lower().split(";"))]
    names = [name for name in names if name.lower().endswith(_STARTABLE)]
    paths = (str(folder / file) for folder in _folders(name, env) for file in names)
    return next(filter(isfile, paths), None)


def find_as_shell(name: str, env: Mapping[str, str], folder: str) -> str | None:
    """The program that cmd.exe in that folder starts by this name. It looks there first."""
    return find(str(Path(folder, name)), env) or find(name, env)


def _folders(name: str, env: Mapping[str, str]) -> list[Path]:
    if re.search(r"[:/\\]", name):
        return [Path.cwd()]
    listed = f"{env.get('PATH', '')};{os.environ.get('PATH', '')}".replace('"', "").split(";")
    return [Path(folder).absolute() for folder in dict.fromkeys(listed) if folder]


def why_not_found(name: str, env: Mapping[str, str]) -> OSError:
    if any(isfile(folder / name) for folder in _folders(name, env)):  # noqa: PTH113
        return PermissionError()
    if find(f".\\{name}", env):
        return OSError(0, f"it is in the current folder, and not on PATH. Write .\\{name}")
    return FileNotFoundError()


def is_script(path: str) -> bool:
    return path.lower().endswith(_SCRIPTS)


def startable(argv: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the whole environment with which to start a command. Raises OSError.

    Windows itself would ignore the command's PATH, and let cmd.exe run a batch file's arguments.
    """
    program = find(argv[0], env)
    if program is None:
        raise why_not_found(argv[0], env)
    system = PureWindowsPath(os.environ["SYSTEMROOT"], "System32")
    if program.lower().endswith(_BATCH):
        # cmd.exe expands a line once, so a % in the variable's value stays as it is.
        interpreter = [str(system / "cmd.exe"), "/d", "/v:off", "/c", f"%{BATCH_VARIABLE}%"]
        return interpreter, {**env, BATCH_VARIABLE: batch_line(program, argv[1:])}
    if program.lower().endswith(".ps1"):
        powershell = find("pwsh", env) or str(system / "WindowsPowerShell/v1.0/powershell.exe")
        return [powershell, "-NoProfile", "-File", program, *argv[1:]], dict(env)
    return [program, *argv[1:]], dict(env)


def as_argument(folder: Path) -> str:
    """An existing folder's path in a form that any program can open.

    Many read their arguments in a code page, so a path beyond ASCII goes by its short name.
    """
    if str(folder).isascii():
        return str(folder)
    try:
        return win32api.GetShortPathName(str(folder))
    except pywintypes.error:
        return str(folder)


def settings_folders(env: Mapping[str, str]) -> list[Path]:
    """Where a program with this environment finds the machine's settings, and then its user's."""
    return [Path(env[name]) for name in ("PROGRAMDATA", SETTINGS_VARIABLE) if env.get(name)]
