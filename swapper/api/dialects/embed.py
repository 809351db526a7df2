"""Ollama's two routes for embeddings, translated to and from OpenAI's."""

import math

from swapper.api.dialects.base import Asked, Json
from swapper.api.dialects.body import Body
from swapper.api.dialects.ollama import PREFIX, Ollama, durations, line
from swapper.api.dialects.ollama_requests import OllamaRequest
from swapper.api.dialects.replies import Chunk
from swapper.errors import Refusal


class EmbedRequest(OllamaRequest):
    input: str | list[str] | None = None
    prompt: str | None = None  # on the older route
    dimensions: int | None = None
    truncate: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.input or self.prompt)


class Embed(Ollama):
    def as_chat(self, body: Body) -> Body:
        asked = EmbedRequest.of(body)
        return Body({"model": asked.model, "input": asked.input})

    def server_path(self, body: Body) -> str:
        return "/v1/embeddings"

    def may_cut(self, body: Body) -> bool:
        """Whether a text that is too long is to be cut, and not refused."""
        return body.get("truncate") is not False

    def wants_stream(self, body: Body) -> bool:
        return False

    def empty_reply(self, model: str, reason: str) -> Json:
        return {"model": model, "embeddings": []}

    def from_chat(self, reply: Chunk, asked: Asked) -> bytes:
        length = asked.body.integer("dimensions") or None
        rows = sorted(_rows(reply), key=lambda row: row["index"])
        vectors = [_normalised(row["embedding"][:length]) for row in rows]
        tokens = {"prompt_eval_count": reply.usage.prompt_tokens if reply.usage else 0}
        return line(
            {"model": asked.body.get("model"), "embeddings": vectors, **durations(asked), **tokens}
        )


class OldEmbed(Embed):
    """One text, whose vector is not normalised."""

    def as_chat(self, body: Body) -> Body:
        asked = EmbedRequest.of(body)
        return Body({"model": asked.model, "input": asked.prompt, "embd_normalize": -1})

    def may_cut(self, body: Body) -> bool:
        return False

    def empty_reply(self, model: str, reason: str) -> Json:
        return {"embedding": []}

    def from_chat(self, reply: Chunk, asked: Asked) -> bytes:
        return line({"embedding": _rows(reply)[0]["embedding"]})


def _rows(reply: Chunk) -> list[Json]:
    if not (isinstance(reply.data, list) and reply.data):
        raise Refusal("model_failed", "The model's reply holds no embeddings.")
    if any(None in row["embedding"] for row in reply.data):  # which is how a server writes NaN
        raise Refusal("model_failed", "The model's embedding holds values that are no numbers.")
    return reply.data


def _normalised(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


EMBEDDING = {f"{PREFIX}/api/embed": Embed(), f"{PREFIX}/api/embeddings": OldEmbed()}
