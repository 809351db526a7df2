"""swapper's own errors. Each code is part of the public interface."""

import time
from typing import Literal, NamedTuple

STATUS = {
    "invalid_request": 400,
    "invalid_config": 400,
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "host_not_allowed": 403,
    "slots_are_managed": 403,
    "parking_is_managed": 403,
    "not_a_node": 403,
    "not_allowed": 403,
    "not_found": 404,
    "model_not_found": 404,
    "tag_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "model_not_loaded": 409,
    "cancelled": 410,  # SDKs would retry a 409 or a 5xx
    "request_too_large": 413,
    "concurrency_limit": 429,
    "queue_full": 429,
    "no_room": 429,
    "headers_too_large": 431,
    "internal_error": 500,
    "not_forgotten": 500,
    "not_supported": 501,
    "model_failed": 502,
    "node_failed": 502,
    "stream_stalled": 502,
    "shutting_down": 503,
    "paused": 503,
    "model_never_fits": 507,
}
ASK_AN_ADMIN = "An admin can read the cause in the log."


class Refusal(Exception):
    def __init__(
        self, code: str, message: str, *, retry_after: float | None = None, for_users: str = ""
    ) -> None:
        """`for_users` stands in for a message that may hold a path or a server's output."""
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after = retry_after
        self.status = STATUS[code]
        self._for_users = for_users

    def as_told(self, *, to_admin: bool) -> "Refusal":
        if to_admin or not self._for_users:
            return self
        return Refusal(self.code, self._for_users, retry_after=self.retry_after)


class CommandError(Exception):
    """Ends a command with a message that names the cause and the fix."""


class Finding(NamedTuple):
    """One result of `swapper doctor`. Only a problem needs fixing."""

    check: str
    status: Literal["ok", "note", "problem"]
    message: str
    fix: str = ""


def shutting_down() -> Refusal:
    return Refusal("shutting_down", "swapper is shutting down. Try again shortly.", retry_after=5)


def key_needed() -> Refusal:
    message = "A valid API key is needed. Send it as `Authorization: Bearer KEY` or `x-api-key`."
    return Refusal("invalid_api_key", message)


def pause_end(until: float | None) -> str:
    """When a pause ends, in words that follow "paused"."""
    if until is None:
        return "until it is resumed"
    return time.strftime("until %Y-%m-%d %H:%M:%S %Z", time.localtime(until))


def paused(until: float | None, now: float) -> Refusal:
    """The refusal during a pause. `until` and `now` are Unix times."""
    message = f"swapper is paused {pause_end(until)}. `swapper resume` ends the pause."
    return Refusal("paused", message, retry_after=until and max(1, until - now))


def internal_error(fault: str) -> Refusal:
    return Refusal("internal_error", f"This failed through {fault}. See swapper's log.")


def failure_for_users(model: str) -> str:
    return f'Model "{model}" has failed. {ASK_AN_ADMIN}'


def model_failed(model: str, cause: str, retry_after: float | None = None) -> Refusal:
    """The cause may quote the server's output, and so any key's text."""
    for_users = failure_for_users(model)
    return Refusal("model_failed", cause, retry_after=retry_after, for_users=for_users)


def not_loaded(model: str) -> Refusal:
    cause = f'"{model}" is not loaded, and this request does not load it'
    return Refusal("model_not_loaded", f"{cause}. Use `swapper models load`.")


def printable(text: str) -> str:
    """Text from files and clients must not be able to end a line or to steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quote(name: str) -> str:
    """A client's text, short and on one line, for a message."""
    return f'"{printable(name[:200])}{"…" if len(name) > 200 else ""}"'


def unknown(kind: str, name: str, known: list[str]) -> Refusal:
    choices = f"Use one of: {', '.join(known)}." if known else f"There are no {kind}s."
    return Refusal(f"{kind}_not_found", f"There is no {kind} {quote(name)}. {choices}")
