"""The variables that name a proxy for downloads."""

import os
import re

_NAMES = ("all_proxy", "http_proxy", "https_proxy")


def variables() -> list[str]:
    """The names of the proxy variables that are set."""
    return sorted(name for name, value in os.environ.items() if value and name.lower() in _NAMES)


def respell() -> None:
    """GNOME writes `socks://`, which httpx refuses, also inside huggingface_hub."""
    for name in variables():
        os.environ[name] = re.sub(r"(?i)^socks://", "socks5h://", os.environ[name])
