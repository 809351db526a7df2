"""What a stream is sent while it waits, in forms that each API's clients accept."""

import itertools
import time
from collections.abc import Iterator

from swapper.api.dialects import sse
from swapper.api.dialects.base import Dialect

COMMENT = b": keep-alive\n\n"


def keep_alives(dialect: Dialect) -> Iterator[bytes]:
    if dialect == "messages":
        return itertools.repeat(sse.named({"type": "ping"}))
    if dialect != "responses":
        return itertools.repeat(COMMENT)
    # Codex counts only events, and OpenAI's SDKs want `response.created` before any other.
    response = {"id": "resp_waiting", "object": "response", "status": "in_progress", "output": []}
    kinds = itertools.chain(["response.created"], itertools.repeat("response.in_progress"))
    return (sse.named({"type": kind, "response": response}) for kind in kinds)


def loading_state(model: str, text: str) -> bytes:
    """llama-swap's `sendLoadingState`: progress as the reasoning of a chat reply."""
    choice = {"index": 0, "delta": {"reasoning_content": text}, "finish_reason": None}
    chunk = {"id": "chatcmpl-waiting", "object": "chat.completion.chunk", "model": model}
    return sse.event(chunk | {"created": int(time.time()), "choices": [choice]})
