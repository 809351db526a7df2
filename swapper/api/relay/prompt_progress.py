"""llama-server's reports on a prompt, which swapper asks for and keeps from the client.

A stream's totals come last. These reports come after each batch of the prompt, so they tell what
a stream has cost even if it is stopped.
"""

from swapper.api.dialects import CHAT, sse
from swapper.api.dialects.body import Body
from swapper.api.dialects.replies import Chunk, Message, ReplyReader, decode

FIELDS = {"return_progress": True}
# The other APIs mix these reports with events that the client needs, or leave them out.
_PATHS = frozenset({*CHAT.paths, "/v1/completions", "/completion", "/completions", "/infill"})
_SIGN = b'"prompt_progress":'  # in a text, the quotes would be escaped


def can_be_hidden(body: Body, path: str) -> bool:
    """Not if the client wants them itself, or the server's pings, which come only in a silence."""
    if path not in _PATHS or body.get("stream") is not True:
        return False
    return not (body.get("return_progress") or "sse_ping_interval" in body.fields)


def take_out(events: bytes, reader: ReplyReader) -> bytes:
    """The events less the reports, of which the reader is told."""
    if _SIGN not in events:
        return events
    kept = []
    for event in sse.split(events):
        chunk = decode(b"".join(sse.payloads(event)))
        if chunk and chunk.prompt_progress and not _has_text(chunk):
            reader.progress = chunk.prompt_progress
        else:
            kept.append(event)
    return b"".join(kept)


def _has_text(chunk: Chunk) -> bool:
    """What the template has begun the reply with, such as `<think>`, may come with a report."""
    return any(choice.delta not in (None, Message()) for choice in chunk.choices)
