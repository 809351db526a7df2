"""Telling a failed save from an edit, so that a reload takes no key or model away by accident."""

from collections.abc import Mapping
from pathlib import Path

from swapper.config.problems import ConfigError, Place
from swapper.config.types import Config

Texts = Mapping[Path, bytes]


def check_whole(before: Config, after: Config, old: Texts, new: Texts) -> None:
    """Raises ConfigError."""
    has_lost_models = bool(before.models) and not after.models
    keeps_keys = all(after.api_keys.get(key) == entry for key, entry in before.api_keys.items())
    if keeps_keys and not has_lost_models:
        return
    for path, text in new.items():
        if path in old and (damage := _damage(old[path], text, has_lost_models)):
            risk = "as a failed save leaves it, so keys or models would be lost"
            fix = "Save it again; to have none, write `apiKeys: []` or `models: {}`"
            raise ConfigError.at(Place(str(path)), "", f"this file {damage}, {risk}. {fix}")


def _damage(old: bytes, new: bytes, has_lost_models: bool) -> str:
    if _has_settings(old) and not _has_settings(new):
        return "is empty"
    if len(new) >= len(old) or not old.startswith(new):
        return ""
    # Anything else is also what deleting its last lines on purpose leaves.
    at_line_end = new.endswith(b"\n") or old[len(new) :].startswith((b"\n", b"\r"))
    is_cut = has_lost_models or not at_line_end or new.rstrip().endswith(b":")
    return "is cut short" if is_cut else ""


def _has_settings(text: bytes) -> bool:
    return any(b":" in line.partition(b"#")[0] for line in text.splitlines())
