"""The headers by which a browser lets another site's page read a reply."""

from starlette.datastructures import Headers

from swapper.api.guards.browsers import is_trusted
from swapper.config.types import Config

DAY = 86400
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_EXPOSED = (
    "X-Swapper-Model",
    "X-Swapper-Slot",
    "X-Swapper-Node",
    "X-Swapper-Cache",
    "Server-Timing",
    "X-Swapper-Ignored",
)


def _may_read(origin: str, config: Config) -> bool:
    """A page that brings a key may be anywhere, unless `security.cors` lists the origins."""
    listed = config.cors.allowed_origins
    if config.api_keys and not listed:
        return True
    return origin in listed or "*" in listed or is_trusted(origin, config)


def reply_headers(origin: str, config: Config) -> dict[str, str]:
    """What every reply to a page of this origin carries."""
    cors = config.cors
    known_as = origin.lower()
    if not _may_read(known_as, config):
        return {}
    headers = {
        "access-control-allow-origin": origin,
        "access-control-expose-headers": ", ".join([*_EXPOSED, *cors.exposed_headers]),
        "vary": "Origin",
    }
    has_cookies = cors.allow_credentials and known_as in cors.allowed_origins
    if has_cookies or known_as in config.allowed_origins:
        headers["access-control-allow-credentials"] = "true"
    return headers


def preflight_headers(asked: Headers, config: Config) -> dict[str, str]:
    """What the reply to a browser's question before a request carries besides."""
    cors = config.cors
    wanted = asked.get("access-control-request-headers", "*")
    headers = {
        "access-control-allow-methods": ", ".join(cors.allowed_methods or _METHODS),
        "access-control-allow-headers": ", ".join(cors.allowed_headers) or wanted,
        "access-control-max-age": str(cors.max_age or DAY),
    }
    is_listed = asked.get("origin", "").lower() in cors.allowed_origins
    asks_for_network = asked.get("access-control-request-private-network") == "true"
    if cors.allow_private_network and is_listed and asks_for_network:
        headers["access-control-allow-private-network"] = "true"
    return headers
