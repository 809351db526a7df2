"""A user's folders, where no XDG variable names another."""

import os
from pathlib import Path

HOME_VARIABLE = "HOME"
MACHINE_CONFIGS: tuple[Path, ...] = (Path("/etc/swapper/config.yaml"),)
SHOWN_CONFIGS = "~/.config/swapper/config.yaml or /etc/swapper/config.yaml"
SHOWN_ENGINES = "swapper/engine in $XDG_DATA_HOME, or else in ~/.local/share"


def config() -> Path:
    """The folder of all programs' settings."""
    return Path.home() / ".config"


def cache() -> Path:
    return _from_systemd("CACHE_DIRECTORY") or Path.home() / ".cache/swapper"


def state() -> Path:
    return _from_systemd("STATE_DIRECTORY") or Path.home() / ".local/state/swapper"


def data() -> Path:
    return Path.home() / ".local/share/swapper"


def _from_systemd(variable: str) -> Path | None:
    """Under systemd the XDG variables are left alone, as they would move the models' caches too."""
    managed = Path(os.environ.get(variable, ""))
    return managed if managed.name == "swapper" else None


def of_llama_cpp(home: Path) -> list[Path]:
    """Where llama.cpp has kept its downloads, unless LLAMA_CACHE was set."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return [caches / "llama.cpp", home / "Library/Caches/llama.cpp"]


def of_ollamas_service() -> list[Path]:
    return [Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama")]
