"""A user's folders, where no XDG variable names another. Only settings roam between machines."""

import os
from pathlib import Path

HOME_VARIABLE = "USERPROFILE"
# A config runs programs, and any user may make a folder in C:\ or in ProgramData.
MACHINE_CONFIGS: tuple[Path, ...] = ()
SHOWN_CONFIGS = r"or $env:APPDATA\swapper\config.yaml"
SHOWN_ENGINES = r"$env:LOCALAPPDATA\swapper\engine"


def config() -> Path:
    """The folder of all programs' settings."""
    return Path(os.environ.get("APPDATA") or Path.home() / "AppData/Roaming")


def cache() -> Path:
    return data() / "cache"


def state() -> Path:
    return data() / "state"


def data() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local") / "swapper"


def of_llama_cpp(home: Path) -> list[Path]:
    """Where llama.cpp has kept its downloads, unless LLAMA_CACHE was set."""
    return [Path(os.environ.get("LOCALAPPDATA") or home / "AppData/Local") / "llama.cpp"]


def of_ollamas_service() -> list[Path]:
    """Ollama runs as its user here."""
    return []
