"""Cutting a request with many texts to embed or rank into pieces, and joining the replies. Pure.

llama-server works through all the texts of one request before it begins the next request.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from swapper.api.dialects.body import Body
from swapper.api.relay import vectors

COHERES_PATH = "/v2/rerank"  # which llama-server lacks, though it takes the same body
EMBEDDING_PATHS = frozenset({"/v1/embeddings", "/embeddings", "/embedding"})
RANKING_PATHS = frozenset({"/v1/rerank", "/v1/reranking", "/rerank", "/reranking", COHERES_PATH})
MOST_TEXTS = 32  # in a piece
MOST_BYTES = 16_384  # likewise, unless it has fewer texts than the model has slots

_items = msgspec.json.Decoder(list[msgspec.Raw])
_rows = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_Row = dict[str, Any]  # whose values stay raw JSON, so that every digit is the server's


@dataclass(frozen=True)
class Piece:
    first: int  # the index of its first text in the whole request
    texts: Sequence[msgspec.Raw]

    def one_by_one(self) -> list["Piece"]:
        return [Piece(self.first + at, [text]) for at, text in enumerate(self.texts)]


@dataclass(frozen=True)
class Answer:
    """The server's reply to a piece."""

    rows: list[_Row]  # numbered as in the whole request
    envelope: Body | None  # None where the reply is a bare list
    tokens: int | None  # None if the reply doesn't tell


@dataclass(frozen=True)
class Whole:
    """A request to embed or rank."""

    body: Body
    field: str  # that holds its texts
    texts: Sequence[msgspec.Raw]
    ranks: bool
    dimensions: int | None = None

    @classmethod
    def of(cls, path: str, body: Body) -> "Whole | None":
        """None if it is not understood, and so is left to the server to refuse. Raises Refusal."""
        ranks = path in RANKING_PATHS
        names = ("documents", "texts") if ranks else ("input", "content")
        field = next((name for name in names if name in body.fields), None)
        if field is None or not _has_plain_top_n(body):
            return None
        given = msgspec.Raw(msgspec.json.encode(body.fields[field]))
        try:
            texts = _items.decode(given)
        except ValueError:
            texts = [] if ranks else [given]
        if not texts:
            return None
        if ranks:
            return cls(body, field, texts, ranks)
        if any(memoryview(text)[0] in b"-0123456789" for text in texts):  # one text, as tokens
            texts = [given]
        return cls(body, field, texts, ranks, vectors.dimensions_of(body))

    def cut(self, slots: int) -> list[Piece]:
        return [Piece(span.start, self.texts[span]) for span in _spans(self.texts, slots)]

    @cached_property
    def _is_sent_as_documents(self) -> bool:
        """Whether it is in the format of Text Embeddings Inference, whose reply has no count."""
        return self.field == "texts" and all(memoryview(t)[0] in b'"' for t in self.texts)

    def body_of(self, piece: Piece) -> bytes:
        fields = {k: v for k, v in self.body.fields.items() if k not in ("top_n", self.field)}
        field = "documents" if self._is_sent_as_documents else self.field
        return msgspec.json.encode(fields | {field: piece.texts})

    def read(self, piece: Piece, reply: bytes) -> Answer:
        """Raises ValueError, LookupError or Refusal."""
        envelope = None if reply.startswith(b"[") else Body.parse(reply)
        listed = envelope.fields.pop(self._rows_field) if envelope else reply
        rows: list[_Row] = _rows.decode(listed)
        for row in rows:
            row["index"] = piece.first + int(bytes(row["index"]))
            if self.dimensions:
                row["embedding"] = vectors.shortened(row["embedding"], self.dimensions)
        return Answer(rows, envelope, tokens_in(reply) if envelope else None)

    @property
    def _rows_field(self) -> str:
        return "results" if self.ranks else "data"

    def join(self, answers: Sequence[Answer]) -> bytes:
        """The reply that the server would have given to the whole request."""
        rows = [row for answer in answers for row in answer.rows]
        if self.ranks:
            rows = sorted(rows, key=_score, reverse=True)[: self.body.get("top_n")]
        if self._is_sent_as_documents:
            return msgspec.json.encode([self._as_for_texts(row) for row in rows])
        envelope = answers[0].envelope
        if envelope is None:
            return msgspec.json.encode(rows)
        tokens = sum(answer.tokens or 0 for answer in answers)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return envelope.encode({"usage": usage, self._rows_field: rows})

    def _as_for_texts(self, row: _Row) -> _Row:
        shown = {"index": row["index"], "score": row["relevance_score"]}
        if self.body.get("return_text") is True:
            shown["text"] = self.texts[row["index"]]
        return shown


def _has_plain_top_n(body: Body) -> bool:
    top_n = body.get("top_n")
    return top_n is None or (type(top_n) is int and top_n >= 0)


def _spans(texts: Sequence[msgspec.Raw], slots: int) -> Iterator[slice]:
    start = 0
    size = 0
    for end, text in enumerate(texts, start=1):
        size += len(text)
        is_full = end - start >= MOST_TEXTS or size >= MOST_BYTES
        if (is_full and end - start >= slots) or end == len(texts):
            yield slice(start, end)
            start = end
            size = 0


def _score(row: _Row) -> float:
    score = msgspec.json.decode(row.get("relevance_score") or row["score"])
    return -math.inf if score is None else float(score)  # the server writes NaN as null


class _Counts(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Counted(msgspec.Struct):
    usage: _Counts


_counted = msgspec.json.Decoder(_Counted)


def tokens_in(reply: bytes) -> int | None:
    """The tokens that any server's reply says it took. Its vectors are skipped."""
    try:
        usage = _counted.decode(reply).usage
    except (ValueError, RecursionError):
        return None
    return usage.prompt_tokens or usage.total_tokens
