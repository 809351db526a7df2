"""A reply of Ollama's or of swapper's as flat facts, and where two of them differ."""

import json
import math
import re
from datetime import UTC, datetime

# Only the types of these can be the same.
VOLATILE = re.compile(
    r"(.*\.)?(\w+_duration|created(_at)?|completed_at|id|system_fingerprint|owned_by|error"
    r"|error\.(message|type)|request_id|cloud\.source|sequence_number|item_id)|ps\..*\.size"
)
JOINED = ("content", "thinking", "response", "text", "reasoning", "arguments")
TOLERANCE = 0.02  # for the logarithm of a probability, or a part of a vector


def facts_in(value):
    return dict(_flat("", value))


def facts_of(response):
    """A stream counts as its pieces put together, since the two cut it at different places."""
    kind = response.headers.get("content-type", "").partition(";")[0]
    facts = {"http": response.status_code}
    if not response.content or (response.is_error and kind != "application/json"):
        return facts
    if kind == "application/json":
        body = response.json()
    elif kind in ("application/x-ndjson", "text/event-stream"):
        lines = [
            line.removeprefix("data: ")
            for line in response.text.split("\n")
            if line and not line.startswith("event:")
        ]
        pieces = [{"ended": True} if line == "[DONE]" else json.loads(line) for line in lines]
        body = {}
        for piece in pieces:
            body = _merged("", body, piece)
    else:
        body = {"text": response.text}
    if response.request.url.path.endswith("/api/ps"):
        body = {"ps": body}
    return facts | {"content-type": kind} | facts_in(body)


def _merged(name, old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(key, old.get(key), value) for key, value in new.items()}
    if name == "choices" and old and new:
        return [_merged("", old[0], new[0])]
    if old and new is not None and (name in JOINED or isinstance(old, list)):
        return old + new
    return old if new is None else new


def _flat(path, value):
    name = path.rpartition(".")[2]
    if name in ("models", "data") and value and "embedding" not in value[0]:
        value = {
            entry.get("name") or entry["id"]: entry | {"label": entry.get("id")} for entry in value
        }
    elif name == "tensors":
        value = {entry["name"]: f"{entry['type']} {entry['shape']}" for entry in value}
    elif name == "parameters" and isinstance(value, str):
        value = str(sorted(map(str.split, value.splitlines())))
    elif name == "modelfile":
        lines = [line.replace('"', "") for line in value.splitlines() if line[:1] not in "#"]
        sources = [line for line in lines if line.startswith(("FROM", "ADAPTER"))]
        value = {"sources": str(sources), "rest": str(sorted(set(lines) - set(sources)))}
    elif name in ("content", "response") and isinstance(value, str) and value.startswith('"'):
        value = value.rstrip()  # the grammars for JSON differ in the spaces that may follow it
    elif name == "capabilities" and isinstance(value, list):
        value = dict.fromkeys(value, True)
    elif name == "embedding" and isinstance(value, list) and value:
        size = math.hypot(*value)
        ends = [part / size * math.sqrt(len(value)) for part in (*value[:4], *value[-4:])]
        value = {"length": len(value), "size": size, "ends": ends}
    elif path == "embeddings":
        value = [{"embedding": vector} for vector in value]
    elif name in ("bytes", "context"):
        value = str(value)
    elif name == "arguments" and isinstance(value, str):
        value = json.loads(value)
    elif name == "modified_at":
        value = int(datetime.fromisoformat(value).timestamp())
    elif name == "expires_at":
        minutes = (datetime.fromisoformat(value) - datetime.now(UTC)).total_seconds() / 60
        value = min(round(minutes / 5) * 5, 10_000)
    elif path in ("error.code", "error.param"):  # Ollama's are always null
        return
    if isinstance(value, list) and value:
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flat(f"{path}.{key}".lstrip("."), item)
    elif VOLATILE.fullmatch(path):
        yield path, type(value).__name__
    else:
        yield path, value


def differences(theirs, ours):
    """The facts of Ollama's that swapper lacks or contradicts. A client passes over any others."""
    if theirs.get("http") != ours.get("http"):
        return {f"{theirs['http']} -> {ours['http']}": (theirs.get("error"), ours.get("error"))}
    absent = "(absent)"
    pairs = {path: (value, ours.get(path, absent)) for path, value in theirs.items()}
    return {path: pair for path, pair in pairs.items() if not _agree(*pair)}


def _agree(theirs, ours):
    if isinstance(theirs, float) or isinstance(ours, float):
        return isinstance(ours, int | float) and abs(theirs - ours) <= TOLERANCE
    return theirs == ours
