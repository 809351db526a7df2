"""Whether to try a download's request again, and how long to wait first. Waiting blocks."""

import contextlib
import re
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime

import httpx

from swapper.config.units import format_duration

PAUSES = (0.5, 2, 5)  # in a row without progress
LONGEST_WAIT = 310  # Hugging Face counts requests over five minutes, and GitHub over an hour
_STEP = 0.5
_SECONDS = r"\d{1,12}"

OnWait = Callable[[str], None]  # hears a sentence on why nothing happens for a while


def unheard(sentence: str) -> None:
    pass


def asked_wait(headers: httpx.Headers, now: float) -> float | None:
    """The seconds that a refusal asks for. Its dates go by the server's clock if it has one."""
    now = _time_of(headers.get("date", "")) or now
    after = headers.get("retry-after", "")
    if re.fullmatch(_SECONDS, after):
        return int(after)
    if (until := _time_of(after)) is not None:
        return max(0, until - now)
    github_reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and re.fullmatch(_SECONDS, github_reset):
        return max(0, int(github_reset) - now)
    hugging_face = re.search(rf"\br *= *0 *; *t *= *({_SECONDS})", headers.get("ratelimit", ""))
    return int(hugging_face[1]) if hugging_face else None


def _time_of(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(date).timestamp()
    return None


def check_reply(reply: httpx.Response) -> None:
    """Raises HTTPStatusError. It names only the host, as a signed address is a secret."""
    if reply.is_success:
        return
    cause = f"{reply.url.host} answered {reply.status_code}"
    if wait := asked_wait(reply.headers, time.time()):
        cause += f", and asks for no more requests for {format_duration(wait)}"
    raise httpx.HTTPStatusError(cause, request=reply.request, response=reply)


class Retries:
    def __init__(self, on_wait: OnWait, while_waiting: Callable[[], None] = lambda: None) -> None:
        """`while_waiting` is called often, and may raise to end the wait."""
        self._on_wait = on_wait
        self._while_waiting = while_waiting
        self._pauses = list(PAUSES)

    def note_progress(self) -> None:
        self._pauses = list(PAUSES)

    def wait_as_asked(self, reply: httpx.Response) -> bool:
        """As `wait_after`, but only for a refusal that says when to come back."""
        try:
            check_reply(reply)
        except httpx.HTTPStatusError as error:
            return asked_wait(reply.headers, time.time()) is not None and self.wait_after(error)
        return False

    def wait_after(self, error: Exception) -> bool:
        """Returns whether to try again."""
        asked = None
        if isinstance(error, httpx.HTTPStatusError):
            reply = error.response
            asked = asked_wait(reply.headers, time.time())
            if asked is None and not (reply.is_server_error or reply.status_code == 429):
                return False
        if not self._pauses or (asked or 0) > LONGEST_WAIT:
            return False
        if asked:
            self._on_wait(f"{error}. Waiting for that.")
        left = max(self._pauses.pop(0), asked or 0)
        while left > 0:
            self._while_waiting()
            time.sleep(min(left, _STEP))
            left -= _STEP
        return True
