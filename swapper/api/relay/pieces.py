"""Cutting a request with many texts to embed or rank into pieces, and joining the replies. Pure.

llama-server works through all the texts of one request before it begins the next request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from swapper.api.dialects.body import Body

EMBEDDING_PATHS = frozenset({"/v1/embeddings", "/embeddings", "/embedding"})
RANKING_PATHS = frozenset({"/v1/rerank", "/v1/reranking", "/rerank", "/reranking"})
MOST_TEXTS = 32  # in a piece
MOST_BYTES = 16_384  # likewise, unless it has fewer texts than the model has slots

_items = msgspec.json.Decoder(list[msgspec.Raw])
_rows = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_Row = dict[str, Any]  # whose values stay raw JSON, so that every digit is the server's


@dataclass(frozen=True)
class Piece:
    first: int  # the index of its first text in the whole request
    body: Body


def cut(path: str, body: Body, slots: int) -> list[Piece]:
    """Empty if the request is small, or is not understood, and so goes on as it is."""
    names = ("input", "content") if path in EMBEDDING_PATHS else ("documents", "texts")
    name = next((name for name in names if name in body.fields), None)
    if name is None or not _has_plain_top_n(body):
        return []
    try:
        texts = _items.decode(msgspec.json.encode(body.fields[name]))
    except ValueError:
        return []
    if any(memoryview(text)[0] not in b'"[{' for text in texts):  # one text, given as tokens
        return []
    rest = {key: value for key, value in body.fields.items() if key != "top_n"}
    spans = list(_spans(texts, slots))
    pieces = [Piece(span.start, Body(rest | {name: texts[span]})) for span in spans]
    return pieces if len(pieces) > 1 else []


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


def join(path: str, whole: Body, replies: Sequence[tuple[Piece, bytes]]) -> bytes:
    """The reply that the server would have given to the whole request. Raises ValueError."""
    name = "data" if path in EMBEDDING_PATHS else "results"
    rows: list[_Row] = []
    envelopes = []
    for piece, reply in replies:
        if reply.startswith(b"["):
            rows += _renumbered(reply, piece.first)
        else:
            envelopes.append(Body.parse(reply))
            rows += _renumbered(envelopes[-1].fields[name], piece.first)
    if path in RANKING_PATHS:
        rows = sorted(rows, key=_score, reverse=True)[: whole.get("top_n")]
    if not envelopes:
        return msgspec.json.encode(rows)
    usages = [envelope.get("usage") for envelope in envelopes]
    usage = {count: sum(usage[count] for usage in usages) for count in usages[0]}
    return envelopes[0].encode({name: rows, "usage": usage})


def _renumbered(listed: bytes | msgspec.Raw, first: int) -> list[_Row]:
    return [row | {"index": first + int(bytes(row["index"]))} for row in _rows.decode(listed)]


def _score(row: _Row) -> float:
    return float(bytes(row.get("relevance_score") or row["score"]))
