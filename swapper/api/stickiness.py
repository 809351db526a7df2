"""What a request says about the slot and cache that it wants."""

from typing import Any

from starlette.requests import Request

from swapper.api.body import Body
from swapper.api.dialects import Dialect
from swapper.backends.identity import digest
from swapper.runtime.calls import Conversation
from swapper.sessions.prompts import Format, read_prompt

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
_FORMATS: dict[Dialect, Format] = {
    "chat": "chat",
    "messages": "chat",
    "responses": "responses",
    "completions": "completion",
    "native": "completion",
    "infill": "infill",
}


def _asked(request: Request, header: str, cookie: str) -> str | None:
    value = request.headers.get(header) or request.cookies.get(cookie) or ""
    return value.encode("latin-1", "replace").decode(errors="replace").strip() or None


def session_of(request: Request) -> str | None:
    session = _asked(request, "x-swapper-session", SESSION_COOKIE)
    if session and len(session) > LONGEST_SESSION:
        return session[: LONGEST_SESSION - 32] + digest(session)
    return session


def tag_of(request: Request) -> str | None:
    return _asked(request, "x-swapper-tag", "swapper_tag")


def read_conversation(
    request: Request, dialect: Dialect, body: Body, session: str | None
) -> Conversation:
    """For the Messages API, `body` is the chat request made of it."""
    kind = _FORMATS[dialect]
    hints = [request.headers.get(name) for name in _HINT_HEADERS]
    hints += [body.get("prompt_cache_key"), body.get("user")]
    source = None
    if kind == "chat":
        source = body.fields
    elif kind == "completion" and isinstance(body.get("prompt"), str):
        source = {"prompt": body.fields["prompt"]}
    limit = body.integer("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
    return Conversation(
        prompt=read_prompt(kind, body.get),
        source=source,
        session=session,
        hint=digest(hints)[:16] if any(hints) else None,
        tag=tag_of(request),
        slot=body.integer("id_slot"),
        lora=_scales(body.get("lora")),
        max_tokens=None if limit is None else max(limit, 1),
        use_cache=body.get("cache_prompt") is not False,
        transient=kind == "infill",
        choices=body.integer("n_cmpl", "n") or 1,
    )


def _scales(entries: Any) -> dict[int, float] | None:
    """None where the server would use its default scales, or refuse the request."""
    try:
        return {int(e.get("id", -1)): float(e.get("scale", 0)) for e in entries} or None
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
