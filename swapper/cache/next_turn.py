"""A conversation's next turn: what it will be sent as, and whether a prompt is that turn. Pure."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from swapper.cache.prompts import ASSISTANT, CALL, MESSAGE, REASONING, USER
from swapper.engines.capabilities import Fields

# What a client sends back of a turn's reasoning, once its user has spoken again.
SentBack = Literal["all", "only the tool calls'", "none"]
NEXT_QUESTION = "And what comes after swapper-7f3a?"  # no template or conversation holds it
_SPACES = b" \t\r\n"


@dataclass(frozen=True)
class Said:
    """The parts of a reply."""

    reasoning: str
    content: str

    @classmethod
    def in_reply(cls, reply: bytes) -> "Said":
        reasoning = b""
        if reply.startswith(REASONING):
            reasoning, _, reply = reply[1:].partition(REASONING)
        return cls(reasoning.decode(errors="replace"), reply.decode(errors="replace"))


def ends_turn(reply: bytes) -> bool:
    """Whether the user speaks after this reply, and not a tool."""
    return CALL not in reply


def gist(text: bytes) -> bytes:
    """A conversation's text without what clients retell differently: reasoning and spaces."""
    return b"".join(text.split(REASONING)[::2]).translate(None, _SPACES)


def end_of_messages(text: bytes, count: int) -> int | None:
    """Where the message after the first `count` begins, if the text has one."""
    place = 0
    for _ in range(count):
        place = text.find(MESSAGE, place + 1)
        if place < 0:
            return None
    return place


def start_of_next_turn(answered: bytes, prompt: bytes) -> int | None:
    """Where a prompt goes on after an answered turn. None unless it retells it and asks again."""
    place = end_of_messages(prompt, answered.count(MESSAGE))
    if place is None or prompt.find(USER, place) < 0:
        return None
    is_retold = prompt.startswith(answered) or gist(prompt[:place]) == gist(answered)
    return place if is_retold else None


def start_of_replies(text: bytes) -> int:
    """Where the replies to the last question begin. A template may lay them out anew later."""
    place = text.find(ASSISTANT, max(0, text.rfind(USER)))
    return len(text) if place < 0 else place


def guess_sent_back(prompt: bytes) -> SentBack:
    """For a client that has not shown it yet, by whether it has sent any reasoning so far."""
    return "all" if REASONING in prompt else "none"


def as_next_turn(request: Fields, said: Said, sent_back: SentBack) -> Fields:
    """The chat request that would follow this one and its reply, with NEXT_QUESTION at its end."""
    messages: list[dict[str, Any]] = msgspec.json.decode(msgspec.json.encode(request["messages"]))
    reply = {"role": "assistant", "content": said.content}
    if sent_back == "all" and said.reasoning:
        reply["reasoning_content"] = said.reasoning
    if sent_back == "none":
        for message in reversed(messages):
            if message.get("role") == "user":
                break
            message.pop("reasoning_content", None)
    question = {"role": "user", "content": NEXT_QUESTION}
    return {**request, "messages": [*messages, reply, question]}
