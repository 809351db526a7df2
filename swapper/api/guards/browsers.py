"""What web pages may do without a key of their own.

Any page that the user opens can send requests to localhost, and a browser adds a remembered
password by itself. Such a request is accepted only from swapper's own pages, a desktop app or a
listed origin. Other clients are never affected.
"""

import contextlib
import ipaddress
import re
import socket
from functools import cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from swapper.config.types import Config
from swapper.errors import Refusal, quote

_MAY_LOAD = ("/upstream/", "/comfyui", "/audiocpp", "/v1/audio/", "/sdapi/", "/lora-adapters")
# No web page can have these origins. Tauri uses the last on Windows.
_DESKTOP_APP = re.compile(
    r"(app|tauri|capacitor|vscode-webview|vscode-file)://[^/\s]*|https?://tauri\.localhost"
)


def changes_state(method: str, path: str) -> bool:
    """Whether the request may change swapper's state. Some of llama-swap's GET routes do."""
    loads = path.startswith(_MAY_LOAD)
    return method not in ("GET", "HEAD", "OPTIONS") or loads or path == "/unload"


@cache
def _own_names() -> frozenset[str]:
    name = socket.gethostname().lower()
    short = name.partition(".")[0]
    return frozenset({"localhost", "host.docker.internal", name, short, f"{short}.local"})


def _host_name(netloc: str) -> str:
    try:
        return (urlsplit(f"//{netloc}").hostname or "").rstrip(".")
    except ValueError:
        return netloc


def _is_listed_host(netloc: str, config: Config) -> bool:
    listed = {_host_name(host.rpartition("://")[2]) for host in config.allowed_hosts}
    return _host_name(netloc) in listed


def _is_our_host(netloc: str, config: Config) -> bool:
    """Whether the name is this machine's own. Any other may be a site's that points here."""
    name = _host_name(netloc)
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    own = name in _own_names() or name.endswith(".localhost")
    return own or "*" in config.allowed_hosts or _is_listed_host(netloc, config)


def trusted_origins(config: Config) -> tuple[str, ...]:
    """The origins whose pages need no key of their own.

    Where there are keys, that means using the visitor's password, which llama-swap's list allows
    only together with `allowCredentials`.
    """
    cors = config.cors
    if config.api_keys and not cors.allow_credentials:
        return config.allowed_origins
    return (*config.allowed_origins, *cors.allowed_origins)


def is_trusted(origin: str, config: Config) -> bool:
    listed = trusted_origins(config)
    is_listed = origin in listed or "*" in listed
    return is_listed or _DESKTOP_APP.fullmatch(origin) is not None


def check_browser(headers: Headers, method: str, path: str, config: Config) -> None:
    """Raise Refusal if the request comes from a web page that may not use swapper."""
    agent = headers.get("user-agent", "")
    site = headers.get("sec-fetch-site")
    source = headers.get("origin") or "/".join(headers.get("referer", "").split("/")[:3])
    looks_like_browser = agent.startswith("Mozilla/") and "PowerShell" not in agent
    if not (source or site or looks_like_browser):
        return
    host = headers.get("host", "").lower()
    source = source.lower()
    listed_as_origin = any(origin.endswith(f"://{host}") for origin in trusted_origins(config))
    if not (_is_our_host(host, config) or listed_as_origin):
        cause = f"Browsers may not reach swapper as {quote(_host_name(host))}"
        fix = "Add that name to allowedHosts in the config, or set apiKeys"
        raise Refusal("host_not_allowed", f"{cause}. {fix}.")
    netloc = source.partition("://")[2]
    if is_trusted(source, config):
        return
    if source:
        own = netloc == host or site == "same-origin" or _is_listed_host(netloc, config)
    elif site:
        own = site in ("same-origin", "none")
    else:  # over plain HTTP a browser sends no Sec-Fetch-Site, and a page can hide its Referer
        own = not ("accept-language" in headers and changes_state(method, path))
    if not own:
        cause = f"A page from {quote(source) if source else 'another site'} may not use swapper"
        fix = "Add its origin to allowedOrigins in the config, or set apiKeys"
        raise Refusal("origin_not_allowed", f"{cause}. {fix}.")
