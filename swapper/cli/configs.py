"""Finding and reading the config for a command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from swapper.cli.errors import CommandError

if TYPE_CHECKING:
    from swapper.config.reader import Loaded


def usual_places() -> list[Path]:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [
        Path("swapper.yaml"),
        Path("config.yaml"),
        home / "swapper/config.yaml",
        Path("/etc/swapper/config.yaml"),
    ]


def find_config(given: Path | None) -> Path:
    if named := given or os.environ.get("SWAPPER_CONFIG"):
        return Path(named)
    if found := next((path for path in usual_places() if path.is_file()), None):
        return found
    looked = ", ".join(map(str, usual_places()))
    raise CommandError(f"There is no config in {looked}. Name one with --config FILE.")


def read_config(path: Path) -> "Loaded":
    from swapper.config.problems import ConfigError
    from swapper.config.reader import load

    try:
        return load(path)
    except ConfigError as error:
        raise CommandError(str(error)) from None
