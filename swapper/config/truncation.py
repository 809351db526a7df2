"""Telling a failed save from an edit, so that a reload takes no key or model away by accident."""

from collections.abc import Mapping
from pathlib import Path

from swapper.config.problems import ConfigError, Place
from swapper.config.types import Config

Texts = Mapping[Path, bytes]


def check_whole(before: Config, after: Config, old: Texts, new: Texts) -> None:
    """Raises ConfigError."""
    if set(before.api_keys) <= set(after.api_keys) and (after.models or not before.models):
        return
    for path, text in new.items():
        if path in old and (damage := _damage(old[path], text)):
            raise ConfigError.at(
                Place(str(path)),
                "",
                f"this file {damage}, as a failed save leaves it, so keys or models would be lost. "
                "Save it again; to have none, write `apiKeys: []` or `models: {}`",
            )


def _damage(old: bytes, new: bytes) -> str:
    if _has_settings(old) and not _has_settings(new):
        return "is empty"
    is_start = len(new) < len(old) and old.startswith(new)
    at_line_end = new.endswith(b"\n") or old[len(new) :].startswith((b"\n", b"\r"))
    return "ends in the middle of a line" if is_start and not at_line_end else ""


def _has_settings(text: bytes) -> bool:
    return any(b":" in line.partition(b"#")[0] for line in text.splitlines())
