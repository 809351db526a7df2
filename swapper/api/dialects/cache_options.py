"""What a request says about the slot and cache that it wants."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import cookie_parser

from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.api.dialects.responses_as_chat import chat_request
from swapper.cache.conversations import Conversation
from swapper.cache.prompts import Format, read_prompt
from swapper.engines import sampling
from swapper.engines.capabilities import Fields
from swapper.system.hashing import digest

SESSION_COOKIE = "swapper_session"
LONGEST_SESSION = 128

# One such id covers a chat, its title and its summaries, so it only breaks ties.
_HINT_HEADERS = (
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
    "thread-id",
    "x-session-affinity",
    "x-openwebui-chat-id",
    "x-litellm-session-id",
    "x-session-id",
)


def _asked(headers: Headers, header: str, cookie: str) -> str | None:
    value = headers.get(header) or cookie_parser(headers.get("cookie", "")).get(cookie) or ""
    return value.encode("latin-1", "replace").decode(errors="replace").strip() or None


def session_of(headers: Headers) -> str | None:
    session = _asked(headers, "x-swapper-session", SESSION_COOKIE)
    if session and len(session) > LONGEST_SESSION:
        return session[: LONGEST_SESSION - 32] + digest(session)
    return session


def tag_of(headers: Headers) -> str | None:
    return _asked(headers, "x-swapper-tag", "swapper_tag")


def read_conversation(headers: Headers, dialect: Dialect, body: Body) -> Conversation:
    kind = dialect.prompt_format
    is_streamed = body.get("stream") is True
    body = body.with_extra_params() if kind == "responses" else body
    hints = [headers.get(name) for name in _HINT_HEADERS]
    hints += [body.get("prompt_cache_key"), body.get("user")]
    source = None
    as_chat: Callable[[], Fields] | None = None
    if kind == "chat":
        source = body.fields
        as_chat = body.fields.copy
    elif kind == "responses":
        as_chat = partial(chat_request, body)
    elif kind == "completion" and isinstance(body.get("prompt"), str):
        source = {"prompt": body.fields["prompt"]}
    limit = _limit(body, kind)
    choices = body.integer("n_cmpl", "n") or 1
    settings = {name: body.get(name) for name in sampling.SETTINGS if body.get(name) is not None}
    return Conversation(
        prompt=read_prompt(kind, body.get),
        source=source,
        as_chat=as_chat,
        session=session_of(headers),
        hint=digest(hints)[:16] if any(hints) else None,
        tag=tag_of(headers),
        slot=body.integer("id_slot"),
        lora=_scales(body.get("lora")),
        max_tokens=None if limit is None else max(limit, 1),
        use_cache=body.get("cache_prompt") is not False,
        transient=kind == "infill" or "input_suffix" in body.fields,
        choices=choices,
        is_streamed=is_streamed,
        can_continue=is_streamed and choices == 1 and dialect.can_continue(body),
        sampling=settings,
    )


def _limit(body: Body, kind: Format) -> int | None:
    """The most tokens that the reply can have. Of several fields, the server heeds only one."""
    names = ["n_predict", "max_completion_tokens", "max_tokens"]
    if kind == "responses":
        names.append("max_output_tokens")
    limits = [body.integer(name) for name in names if body.get(name) is not None]
    known = [limit for limit in limits if limit is not None]
    return max(known) if known and known == limits else None  # a negative one sets no limit


def _scales(entries: Any) -> dict[int, float] | None:
    """None where the server would use its default scales, or refuse the request."""
    try:
        return {int(e.get("id", -1)): float(e.get("scale", 0)) for e in entries} or None
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
