"""Orders of messages that agents send and some chat templates refuse, and how to join them. Pure.

A message is only ever added to the one before it, so a conversation's next prompt still starts
with its last one. It works on the messages of the chat, Responses and Messages APIs alike.
"""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any, Literal

Order = Literal["second system", "later system", "second user", "user after tool"]
Message = dict[str, Any]

EXAMPLES: dict[Order, tuple[str, ...]] = {
    "second system": ("system", "system", "user"),
    "later system": ("system", "user", "assistant", "system", "user", "system"),
    "second user": ("user", "user"),
}
SYSTEM_ROLES = ("system", "developer")
_TEXT = ("text", "input_text")
_GAP = "\n\n"


def is_unusual(roles: Sequence[object]) -> bool:
    """Whether a template may refuse this order. A tool's result may have no role."""
    pairs = pairwise(roles)
    return any(b in SYSTEM_ROLES or (b == "user" and a in ("user", "tool", None)) for a, b in pairs)


def joined(messages: Sequence[Message], refused: Container[Order], text_type: str) -> list[Message]:
    """The messages with each refused order joined. `text_type` names the API's text parts."""
    result = list(messages[:1])
    for message in messages[1:]:
        role = message.get("role")
        last = result[-1]
        is_from_user = last.get("role") == "user"
        is_from_tool = last.get("role") == "tool" or "output" in last
        if role == "user" and is_from_tool:
            joins = "user after tool" in refused
        elif role not in SYSTEM_ROLES:
            joins = role == "user" and is_from_user and "second user" in refused
            joins = joins and not (_tool_result(last) or _tool_result(message))
        elif last.get("role") in SYSTEM_ROLES and all(
            m.get("role") in SYSTEM_ROLES for m in result
        ):
            joins = "second system" in refused
        elif "later system" in refused:
            # As a user's turn of its own, it would make templates drop a tool loop's reasoning.
            joins = is_from_user or is_from_tool
            message = {**message, "role": "user"}
        else:
            joins = False
        if joins:
            result[-1] = _extended(last, _parts(message.get("content"), text_type), text_type)
        else:
            result.append(message)
    return result


def _tool_result(message: Message) -> int | None:
    """How many parts lead up to the last tool result in a message of the Messages API."""
    parts = reversed(list(enumerate(_parts(message.get("content"), ""), start=1)))
    return next((count for count, part in parts if part.get("type") == "tool_result"), None)


def _extended(message: Message, more: list[Message], text_type: str) -> Message:
    field = "output" if "output" in message else "content"
    parts = _parts(message.get(field), text_type)
    if count := _tool_result(message):
        parts[count - 1] = _extended(parts[count - 1], more, text_type)
        return {**message, field: parts}
    if all(part.get("type") in _TEXT for part in parts + more):
        return {**message, field: _GAP.join(str(part.get("text", "")) for part in parts + more)}
    return {**message, field: [*parts, {"type": text_type, "text": _GAP}, *more]}


def _parts(content: Any, text_type: str) -> list[Message]:
    items = content if isinstance(content, list) else [content] if content else []
    return [item if isinstance(item, dict) else {"type": text_type, "text": item} for item in items]
