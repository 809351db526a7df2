"""Reading a reply as it passes: whether it is complete, its token counts, and its text."""

import contextlib
import re
from typing import Any

import msgspec
from msgspec import Struct

from swapper.cache.conversations import CutCounts, Usage
from swapper.cache.prompts import chat_content, response_turns
from swapper.errors import printable


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: Function = msgspec.field(default_factory=Function)


class Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct):
    index: int = 0
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    logprobs: Any = None


class Timings(Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0
    prompt_ms: float = 0
    predicted_ms: float = 0


class PromptProgress(Struct):
    cache: int = 0
    processed: int = 0  # with those from the cache


class _Cached(Struct):
    cached_tokens: int | None = None


class _Counts(Struct):
    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None
    input_tokens_details: _Cached | None = None


class Block(Struct):
    """A part of a reply in the Messages or Responses API, or a piece of one."""

    type: str = ""
    id: str = ""
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    input: Any = None


class Chunk(Struct):
    """A whole reply or one event of a stream, in any dialect."""

    id: str = ""
    model: str = ""
    type: str = ""
    choices: list[Choice] = []
    content: Any = None
    stop: bool = False
    stop_type: str = ""
    completion_probabilities: Any = None
    data: Any = None  # embeddings
    output: Any = None
    timings: Timings | None = None
    prompt_progress: PromptProgress | None = None
    usage: _Counts | None = None
    response: "Chunk | None" = None
    message: "Chunk | str | None" = None
    error: Any = None
    delta: Block | str | None = None
    item: Block | None = None
    content_block: Block | None = None


_decoder = msgspec.json.Decoder(Chunk)
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


def decode(data: bytes) -> Chunk | None:
    try:
        return _decoder.decode(data)
    except (ValueError, RecursionError):
        return None


def error_in(data: bytes, chunk: Chunk) -> dict[str, Any] | None:
    """With a `message`. llama-server's Messages streams have one that is not under `error`."""
    is_flat = chunk.type.endswith("_error") and isinstance(chunk.message, str)
    if not (error := msgspec.json.decode(data) if is_flat else chunk.error):
        return None
    return {"message": ""} | error if isinstance(error, dict) else {"message": str(error)}


def summary(error: dict[str, Any]) -> str:
    """For the log. After a colon, a server may quote the prompt or the reply."""
    text = str(error["message"]).rpartition("Jinja Exception: ")[2]
    cause = re.split(r"[:\n]", text.strip(), maxsplit=1)[0][:200]
    return printable(f"{cause} ({kind})" if isinstance(kind := error.get("type"), str) else cause)


class ReplyReader:
    def __init__(self) -> None:
        self.complete = False
        self.has_last_event = False  # at which a client may hang up
        self.error: dict[str, Any] | None = None
        self.usage: Usage | None = None
        self.progress: PromptProgress | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, list[str]] = {}  # a name, then pieces of its arguments
        self._output: Any = None
        self._marked = 0, 0

    def read(self, data: bytes) -> Chunk | None:
        if data == b"[DONE]":
            self.complete = self.has_last_event = True
        elif chunk := decode(data):
            self._note(chunk)
            if chunk.error or chunk.message:
                self.error = error_in(data, chunk) or self.error
            return chunk
        return None

    @classmethod
    def usage_of(cls, chunk: Chunk) -> Usage | None:
        reader = cls()
        cls._note(reader, chunk)
        return reader.usage

    @property
    def has_tool_call(self) -> bool:
        return bool(self._calls)

    def counts_so_far(self) -> CutCounts:
        """What is known of a stream that has not come to its totals."""
        generated = self._count_pieces()
        if self.usage:  # the Messages API begins with the prompt's counts
            return CutCounts(self.usage.reused, self.usage.evaluated, generated)
        if self.progress:
            reused = self.progress.cache
            return CutCounts(reused, self.progress.processed - reused, generated)
        return CutCounts(None, None, generated)

    def _count_pieces(self) -> int:
        """The pieces of text that a stream has brought. Each is a token or more."""
        arguments = [piece for _, *pieces in self._calls.values() for piece in pieces]
        return sum(map(bool, [*self._reasoning, *self._text, *arguments]))

    def mark(self) -> None:
        self._marked = len(self._reasoning), len(self._text)

    def rewind(self) -> tuple[str, str]:
        """Forget all since the mark, and give the reasoning and the text up to there."""
        del self._reasoning[self._marked[0] :], self._text[self._marked[1] :]
        self.error = None
        self._calls = {}
        return "".join(self._reasoning), "".join(self._text)

    def text(self) -> bytes:
        """The reply, as it will stand in the conversation's next prompt."""
        if self._output:
            return b"".join(content for _, content in response_turns(self._output))
        calls = [
            {"function": {"name": name, "arguments": "".join(arguments)}}
            for name, *arguments in self._calls.values()
        ]
        reasoning = "".join(self._reasoning)
        text = "".join(self._text)
        return chat_content({"reasoning_content": reasoning, "content": text, "tool_calls": calls})

    def _note(self, chunk: Chunk) -> None:
        for choice in chunk.choices:
            self.complete |= choice.finish_reason is not None
            if choice.index == 0:
                self._note_message(choice.delta or choice.message or Message(choice.text))
        if isinstance(chunk.content, str):  # of /completion and /infill
            self._text.append(chunk.content)
        if chunk.type:
            self._note_typed(chunk)
        self.has_last_event |= chunk.stop or chunk.type in _LAST_EVENTS
        self.complete |= self.has_last_event
        whole = chunk.response or (chunk.message if isinstance(chunk.message, Chunk) else chunk)
        self._output = whole.output or self._output
        self.progress = chunk.prompt_progress or self.progress
        if timings := chunk.timings:
            self.usage = Usage(
                reused=timings.cache_n,
                evaluated=timings.prompt_n,
                generated=timings.predicted_n,
                prompt_seconds=timings.prompt_ms / 1000,
                reply_seconds=timings.predicted_ms / 1000,
            )
        elif whole.usage:
            self._note_counts(whole.usage)

    def _note_message(self, message: Message) -> None:
        if message.content:
            self._text.append(message.content)
        if message.reasoning_content:
            self._reasoning.append(message.reasoning_content)
        for position, call in enumerate(message.tool_calls or ()):
            index = position if call.index is None else call.index
            parts = self._calls.setdefault(index, [call.function.name or ""])
            parts.append(call.function.arguments or "")

    def _note_typed(self, chunk: Chunk) -> None:
        if chunk.type == "response.output_text.delta":
            self._text.append(str(chunk.delta))
        elif chunk.type == "response.reasoning_text.delta":
            self._reasoning.append(str(chunk.delta))
        elif chunk.type == "message":
            with contextlib.suppress(msgspec.ValidationError):
                for block in msgspec.convert(chunk.content, list[Block]):
                    self._note_block(block)
        elif isinstance(piece := chunk.delta or chunk.content_block or chunk.item, Block):
            self._note_block(piece)

    def _note_block(self, block: Block) -> None:
        self._note_message(Message(block.text, block.thinking))
        if block.type in ("tool_use", "function_call"):
            whole = [msgspec.json.encode(block.input).decode()] if block.input else []
            self._calls[len(self._calls)] = [block.name or "", *whole]
        elif block.partial_json and self._calls:
            self._calls[len(self._calls) - 1].append(block.partial_json)

    def _note_counts(self, counts: _Counts) -> None:
        generated = counts.completion_tokens or counts.output_tokens or 0
        prompt = counts.prompt_tokens or counts.input_tokens
        details = counts.prompt_tokens_details or counts.input_tokens_details
        if prompt is None:  # Anthropic's streams give the prompt's counts first, and these last
            self.usage = self.usage and Usage(self.usage.reused, self.usage.evaluated, generated)
        elif counts.cache_read_input_tokens is not None:
            self.usage = Usage(counts.cache_read_input_tokens, prompt, generated)
        else:
            reused = (details and details.cached_tokens) or 0
            self.usage = Usage(reused, prompt - reused, generated)
