"""OpenAI's APIs, where they differ from the plain dialect."""

import itertools
import time
from collections.abc import Iterator

from swapper.api.dialects import sse
from swapper.api.dialects.base import Dialect


class Chat(Dialect):
    def progress(self, model: str, text: str) -> bytes:
        """As the reply's reasoning, which is how llama-swap shows it."""
        choice = {"index": 0, "delta": {"reasoning_content": text}, "finish_reason": None}
        chunk = {"id": "chatcmpl-waiting", "object": "chat.completion.chunk", "model": model}
        return sse.event(chunk | {"created": int(time.time()), "choices": [choice]})


class Responses(Dialect):
    def keep_alives(self) -> Iterator[bytes]:
        """Codex counts only events, and OpenAI's SDKs want `response.created` before any other."""
        reply = {"id": "resp_waiting", "object": "response", "status": "in_progress", "output": []}
        kinds = itertools.chain(["response.created"], itertools.repeat("response.in_progress"))
        return (sse.named({"type": kind, "response": reply}) for kind in kinds)

    def error_event(self, status: int, code: str, message: str) -> bytes:
        """OpenAI's SDKs raise on the first, by its `error` field; Codex reads only the second."""
        body = self.error_body(status, code, message)
        failed = {"object": "response", "status": "failed", "output": [], **body}
        first = sse.named({"type": "error", "code": code, "message": message, **body})
        return first + sse.named({"type": "response.failed", "response": failed})
