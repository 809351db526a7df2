"""llama.cpp's `config.ini` files, which set flags that a command doesn't show."""

import configparser
import contextlib
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from swapper.system import programs

NAME = "llama.cpp/config.ini"


def in_container(env: Mapping[str, str]) -> list[PurePosixPath]:
    """Where a server on Linux with these variables looks, whichever system swapper is on."""
    own = env.get("XDG_CONFIG_HOME") or PurePosixPath(env.get("HOME") or "/root", ".config")
    return [PurePosixPath("/etc", NAME), PurePosixPath(own, NAME)]


def read(env: Mapping[str, str]) -> tuple[str, ...]:
    """The texts of the config.ini files that exist. A later one wins."""
    texts = []
    for folder in programs.settings_folders(env):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            texts.append((folder / NAME).read_text(encoding="utf-8", errors="replace"))
    return tuple(texts)


class _Parser(configparser.RawConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr  # -c and -C are different flags


def settings(texts: Iterable[str]) -> dict[str, str]:
    """What applies to every server: `[*]`, then the lines above the first section."""
    found: dict[str, str] = {}
    for text in texts:
        parser = _Parser(delimiters="=", inline_comment_prefixes=(";", "#"), strict=False)
        with contextlib.suppress(configparser.Error):  # llama-server will refuse it too
            parser.read_string(f"[default]\n{text}")
            for section in filter(parser.has_section, ("*", "default")):
                found |= parser.items(section)
    return found
