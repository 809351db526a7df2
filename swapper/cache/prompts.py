"""A request's prompt as one byte string, in the order in which a chat template would lay it out.

Two prompts share about as long a prefix here as they do in tokens, and this costs no call to the
server. It only steers: llama-server compares the real tokens, so a wrong guess costs time and
never changes an answer.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import xxhash

Format = Literal["chat", "responses", "completion", "infill"]

MESSAGE = b"\x1e"
CONTENT = b"\x1f"
REASONING = b"\x1d"
MEDIA = b"\x1c"
CALL = b"\x1a"
USER = MESSAGE + b"user" + CONTENT
ASSISTANT = MESSAGE + b"assistant" + CONTENT
TOKENS_PER_MEDIA = 1024
LONG_OPENING = 256

Turn = tuple[str, bytes]  # role, content


@dataclass(frozen=True, slots=True)
class Prompt:
    text: bytes
    content_start: int  # a match that ends before this covers only the template
    opening_end: int  # a match that reaches this is the same conversation, and not a sibling
    messages: int

    @property
    def has_history(self) -> bool:
        """Whether it holds an earlier reply."""
        return self.text.count(ASSISTANT) > 1

    @property
    def media(self) -> int:
        return self.text.count(MEDIA) if MEDIA in self.text else 0

    @property
    def overhead(self) -> int:
        """An upper bound on the tokens that the text doesn't show."""
        return 128 + 8 * self.messages + TOKENS_PER_MEDIA * self.media

    @property
    def most_tokens(self) -> int:
        """No tokenizer makes more than one token of a byte."""
        return len(self.text) + self.overhead


def shared_length(a: bytes, b: bytes) -> int:
    """The length of the common prefix, by halving, so that memcmp does the work."""
    low = 0
    high = min(len(a), len(b))
    view = memoryview(b)
    while low < high:
        middle = (low + high + 1) // 2
        if a.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def opening_words(text: bytes, most: int = 80) -> str:
    """The start of the first user message, or of a plain prompt, on one line."""
    at = text.find(USER)
    start = at + len(USER) if at >= 0 else text.find(CONTENT) + 1
    said = text[start : start + 16 * most].partition(MESSAGE)[0]
    words = " ".join(re.sub(MEDIA + b"[0-9a-f]{16}", b" ", said).decode(errors="ignore").split())
    return words[:most] + "…" * (len(words) > most)


def read_prompt(kind: Format, field: Callable[[str], Any]) -> Prompt:
    """A request's prompt. Any JSON is accepted, as judging a request is the server's job."""
    if kind == "chat":
        turns = [(str(m.get("role")), chat_content(m)) for m in _objects(field("messages"))]
        return _conversation(turns, field("tools"))
    if kind == "responses":
        system = [("system", _content(field("instructions")))] if field("instructions") else []
        items = field("input")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        return _conversation(system + response_turns(items), field("tools"))
    names = ("input_extra", "input_prefix", "prompt", "input_suffix")
    text = b"".join(_content(field(n)) for n in (names if kind == "infill" else ["prompt"]))
    return Prompt(CONTENT + text, 1, 1 + _opening(text), 0)


def chat_content(message: dict[str, Any]) -> bytes:
    calls = (call.get("function") for call in _objects(message.get("tool_calls")))
    said = _reasoning(_content(message.get("reasoning_content"))) + _content(message.get("content"))
    return said + b"".join(map(_call, _objects(list(calls))))


def response_turns(items: Any) -> list[Turn]:
    """The Responses API splits one assistant turn into reasoning, text and calls."""
    turns: list[tuple[str, list[bytes]]] = []
    for item in _objects(items):
        match item.get("type"):
            case "reasoning":
                role = "assistant"
                content = _reasoning(_content(item.get("content")))
            case "function_call":
                role = "assistant"
                content = _call(item)
            case "function_call_output":
                role = "tool"
                content = _content(item.get("output"))
            case _:
                role = str(item.get("role"))
                content = _content(item.get("content"))
        if role == "assistant" and turns and turns[-1][0] == role:
            turns[-1][1].append(content)
        else:
            turns.append((role, [content]))
    return [(role, b"".join(parts)) for role, parts in turns]


def _conversation(turns: list[Turn], tools: Any) -> Prompt:
    messages = len(turns)
    if tools:  # most templates put them at the end of the system message
        after_system = int(bool(turns) and turns[0][0] in ("system", "developer"))
        turns.insert(after_system, ("tools", msgspec.json.encode(tools)))
    if not turns or turns[-1][0] != "assistant":
        turns.append(("assistant", b""))
    pieces: list[bytes] = []
    opening_end = 0
    for role, content in turns:
        pieces.append(MESSAGE + role.encode() + CONTENT)
        if role == "user" and not opening_end:
            opening_end = sum(map(len, pieces)) + _opening(content)
        pieces.append(content)
    text = b"".join(pieces)
    return Prompt(text, len(pieces[0]), opening_end or len(text), messages)


def _opening(content: bytes) -> int:
    """All of a short first message, or half of a long one."""
    return min(len(content), max(len(content) // 2, LONG_OPENING))


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    items: Iterable[Any] = value if isinstance(value, list) else ()
    return (item for item in items if isinstance(item, dict))


def _content(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list):
        return b"".join(map(_content, value))
    if isinstance(value, dict):
        if isinstance(value.get("text"), str):
            return _content(value["text"])
        return MEDIA + xxhash.xxh3_64_hexdigest(msgspec.json.encode(value)).encode()
    return b"" if value is None else f"{value},".encode()  # a token id


def _reasoning(text: bytes) -> bytes:
    return REASONING + text + REASONING if text else b""


def _call(function: dict[str, Any]) -> bytes:
    arguments = function.get("arguments")
    text = arguments.encode() if isinstance(arguments, str) else msgspec.json.encode(arguments)
    # Clients parse the arguments and print them again, with their own spacing.
    return CALL + _content(function.get("name")) + b"".join(text.split())
