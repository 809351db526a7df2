"""Taking back a key that was typed into a browser's own password prompt.

A browser repeats such a password until the server refuses it, and no page can make it forget one.
So a browser that may have one gets a cookie, which the dashboard changes when its user signs out.
swapper then refuses that browser's password, until the browser has dropped it and asks anew.
"""

from starlette.datastructures import Headers
from starlette.requests import cookie_parser

from swapper.system.hashing import digest

# The dashboard's sign-out.js has these too.
_COOKIE_PREFIX = "swapper_password_"
_KEPT = "kept"
_SIGNED_OUT = "signed-out"


def disregards_password(headers: Headers) -> bool:
    """Whether to ignore the browser's password. The dashboard must work only by its own key."""
    return _is_from_dashboard(headers) or _state(headers) == _SIGNED_OUT


def cookies(headers: Headers) -> list[tuple[bytes, bytes]]:
    """The cookie for a reply that asks for a password, or that answers a request with one."""
    is_browser = headers.get("user-agent", "").startswith("Mozilla/")
    if not is_browser or _is_from_dashboard(headers):
        return []
    if _state(headers) is None or _will_drop_password(headers):
        return [(b"set-cookie", f"{_cookie_name(headers)}={_KEPT}; Path=/; SameSite=Lax".encode())]
    return []


def _will_drop_password(headers: Headers) -> bool:
    """Whether a refusal makes the browser drop its password.

    Only when it opens a page is the password surely the browser's, and not a script's.
    """
    has_password = headers.get("authorization", "").lower().startswith("basic ")
    opens_page = "text/html" in headers.get("accept", "")
    return _state(headers) == _SIGNED_OUT and has_password and opens_page


def _state(headers: Headers) -> str | None:
    return cookie_parser("; ".join(headers.getlist("cookie"))).get(_cookie_name(headers))


def _cookie_name(headers: Headers) -> str:
    """A browser keeps a password for each port, but shares its cookies among them."""
    return _COOKIE_PREFIX + digest(headers.get("host", ""))[:8]


def _is_from_dashboard(headers: Headers) -> bool:
    return headers.get("x-requested-with") == "swapper"
