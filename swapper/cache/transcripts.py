"""Reading the text of a prompt or a cache back into messages, and into words for people. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from swapper.cache.prompts import CALL, CONTENT, MEDIA, MESSAGE, REASONING
from swapper.telemetry.status import ShownMessage

_HEAD = re.compile(MESSAGE + b"([^" + MESSAGE + CONTENT + b"]{0,32})" + CONTENT)
_REASONING = re.compile(REASONING + b"([^" + REASONING + b"]*)" + REASONING)
_MEDIA = re.compile(MEDIA + b"([0-9a-f]{16})")
_TOOLS = "tools"
MOST_MESSAGES = 10_000  # the last takes all the rest, so that no text takes long to read


@dataclass(frozen=True, slots=True)
class Message:
    number: int | None  # from 1; None for the tool definitions, and for a plain prompt
    role: str | None  # None for a plain prompt
    start: int  # of its content, within the whole text
    content: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.content)

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def reasoning(self) -> bytes:
        return b"".join(_REASONING.findall(self.content))

    @property
    def without_reasoning(self) -> bytes:
        if REASONING not in self.content:
            return self.content
        return _REASONING.sub(b"", self.content)

    @property
    def identity(self) -> tuple[str | None, bytes]:
        """What a message keeps when it is moved, and when its reasoning is left out."""
        return self.role, self.without_reasoning


@dataclass(frozen=True)
class Transcript:
    text: bytes
    messages: Sequence[Message]  # a plain prompt is one
    tools: Message | None = None

    @classmethod
    def of(cls, text: bytes) -> "Transcript":
        heads = list(islice(_HEAD.finditer(text), MOST_MESSAGES))
        if not (heads and text.startswith(MESSAGE)):
            return cls(text, [Message(None, None, 1, text[1:])])
        ends = [head.start() for head in heads[1:]] + [len(text)]
        messages: list[Message] = []
        tools = None
        for head, end in zip(heads, ends, strict=True):
            role = head[1].decode(errors="replace")
            content = text[head.end() : end]
            if role == _TOOLS and tools is None and len(messages) < 2:
                tools = Message(None, role, head.end(), content)
            else:
                messages.append(Message(len(messages) + 1, role, head.end(), content))
        return cls(text, messages, tools)

    @property
    def is_chat(self) -> bool:
        return self.text.startswith(MESSAGE)

    @cached_property
    def parts(self) -> list[Message]:
        """The messages and the tool definitions, in the order of the text."""
        if self.tools is None:
            return list(self.messages)
        return sorted([*self.messages, self.tools], key=lambda part: part.start)

    @cached_property
    def said(self) -> Sequence[Message]:
        """The messages, without the empty one that only opens a reply."""
        return [message for message in self.messages if not self._opens_reply(message)]

    def _opens_reply(self, message: Message) -> bool:
        return message.role == "assistant" and message.start == len(self.text)

    @cached_property
    def last_turn(self) -> Sequence[Message]:
        """The replies and tool results since the user last spoke."""
        users = [at for at, message in enumerate(self.messages) if message.role == "user"]
        since = self.messages[users[-1] + 1 :] if users else []
        replies = [at for at, message in enumerate(since) if message.role == "assistant"]
        return since[replies[0] :] if replies else []

    def part_at(self, position: int) -> Message:
        parts = self.parts
        return next((part for part in parts if position < part.end), parts[-1])

    def shown(self) -> list[ShownMessage]:
        return [_shown(part) for part in self.parts if not self._opens_reply(part)]


def _shown(message: Message) -> ShownMessage:
    text, *calls = message.without_reasoning.split(CALL)
    return ShownMessage(
        message=message.number,
        role=message.role,
        reasoning=readable(message.reasoning),
        text=readable(text),
        tool_calls=[readable(call) for call in calls],
    )


def readable(text: bytes) -> str:
    """A stretch of text with words in place of its marks. A character that is cut is left out."""
    text = _HEAD.sub(rb"\n[\1] ", text)
    text = _MEDIA.sub(rb"[media \1]", text)
    text = text.replace(REASONING, b"[reasoning]").replace(CALL, b"[call]")
    return text.decode(errors="ignore")
