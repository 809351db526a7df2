"""What a request asks of the cache, and what the cache is told of its reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from swapper.cache.prompts import Prompt, read_prompt
from swapper.engines.capabilities import Capabilities, Fields
from swapper.engines.sampling import defaults_in, keeps_state


@dataclass(frozen=True)
class Conversation:
    """What a request that generates text asks of a slot."""

    prompt: Prompt
    source: Fields | None = None  # the request, where the server can turn it into tokens
    as_chat: Callable[[], Fields] | None = None  # the chat request that the server makes of it
    session: str | None = None
    hint: str | None = None
    tag: str | None = None
    slot: int | None = None
    lora: dict[int, float] | None = None
    max_tokens: int | None = None
    use_cache: bool = True
    transient: bool = False
    choices: int = 1
    is_streamed: bool = False
    can_continue: bool = False  # its stream, from what has been sent of it
    sampling: Fields = field(default_factory=dict)  # its own of `sampling.SETTINGS`
    takes_any_slot: bool = False  # its route can't name one, and it leaves its prompt there

    @classmethod
    def in_any_slot(cls) -> "Conversation":
        """For a request such as a transcription, whose prompt only the server knows."""
        nothing = read_prompt("completion", lambda name: None)
        return cls(nothing, use_cache=False, takes_any_slot=True)

    def can_continue_on(self, server: Capabilities) -> bool:
        """Whether that server would give the same rest of its stream, after an overflow."""
        if not (self.can_continue and server.continues_replies):
            return False
        return not keeps_state({**defaults_in(server.props), **self.sampling})


@dataclass(frozen=True)
class Usage:
    reused: int
    evaluated: int
    generated: int
    prompt_seconds: float | None = None
    reply_seconds: float | None = None


@dataclass(frozen=True)
class CutCounts:
    """The tokens of a stream that was cut. The prompt's are None if its server hasn't told them."""

    reused: int | None
    evaluated: int | None
    generated: int


@dataclass
class Outcome:
    """How far the server got. `refused` means that it left the slot as it was."""

    end: Literal["unsent", "abandoned", "refused", "broken", "answered"] = "unsent"
    reply: bytes = b""
    usage: Usage | None = None
    could_reuse: bool = True

    def start_again(self) -> None:
        """The request is to be sent once more."""
        self.end = "unsent"
        self.reply = b""
        self.usage = None
