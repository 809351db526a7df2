"""Reading a list of models in OpenAI's shape, with what vLLM, llama-swap and others add to it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import anyio
import httpx
import msgspec

from swapper.config.listed import Listed
from swapper.config.sections import Advertised, Input, Output
from swapper.engines.capabilities import EngineError
from swapper.system.machine import Machine

LARGEST_LIST = 4_000_000  # bytes
LONGEST_ID = 512
DEEPEST_METADATA = 16  # it is sent on, and writing JSON takes stack
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window")
_SET_BY_ITS_LISTER = ("type", "peerID", "modelID", "aliases")  # in `meta.llamaswap`


class _List(msgspec.Struct):
    data: list[msgspec.Raw] | None  # Ollama sends null while it has no model


async def fetch(
    machine: Machine, url: str, auth: Mapping[str, str], patience: float
) -> list[Listed]:
    """It follows no redirect, as that would take the key elsewhere. Raises EngineError."""
    body = bytearray()
    try:
        request = httpx.Request("GET", url, headers={"accept": "application/json", **auth})
        with anyio.fail_after(patience):
            async with contextlib.aclosing(await machine.send(request)) as reply:
                if not reply.is_success:
                    raise EngineError(f"it answered with {reply.status_code}", reply.status_code)
                async for chunk in reply.aiter_raw():
                    body += chunk
                    if len(body) > LARGEST_LIST:
                        raise EngineError("its answer is over 4 MB", reply.status_code)
    except TimeoutError:
        raise EngineError(f"it did not answer within {patience:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = str(error) or type(error).__name__
        raise EngineError(f"it can't be reached ({cause})") from None
    try:
        return read(bytes(body))
    except (ValueError, RecursionError):
        raise EngineError("its answer is not a list of models", reply.status_code) from None


def read(body: bytes) -> list[Listed]:
    """The first row of each id. What has an unexpected type is left out. Raises ValueError."""
    found: dict[str, Listed] = {}
    for row in _rows(body):
        id = _at(row, "id", str)
        if 0 < len(id) <= LONGEST_ID and id.isprintable() and id not in found:
            found[id] = _listed(id, row)
    return list(found.values())


def _rows(body: bytes) -> Iterator[Any]:
    """Those that can be read. Some servers, such as Together's, send the bare list."""
    whole = msgspec.json.decode(body, type=_List | list[msgspec.Raw])
    for raw in whole if isinstance(whole, list) else whole.data or ():
        with contextlib.suppress(ValueError):
            yield msgspec.json.decode(raw)


def _at(holder: Any, path: str, kind: type) -> Any:
    """The value at a dotted path if it is of this kind, and else the kind's empty value."""
    for name in path.split("."):
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if type(holder) is kind else kind()


def _listed(id: str, row: dict[str, Any]) -> Listed:
    meta = _at(row, "meta.llamaswap", dict)
    metadata = {
        name: value
        for name, value in meta.items()
        if name not in _SET_BY_ITS_LISTER and _is_within(value, DEEPEST_METADATA)
    }
    return Listed(
        id=id,
        is_second_hand=meta.get("type") in ("peer", "alias"),
        name=_at(row, "name", str).strip(),
        description=_at(row, "description", str).strip(),
        owner=_at(row, "owned_by", str),
        status=_at(row, "status.value", str),
        metadata=metadata,
        capabilities=_capabilities(row),
    )


def _is_within(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return True
    return levels > 0 and all(_is_within(item, levels - 1) for item in value)


def _capabilities(row: dict[str, Any]) -> Advertised:
    """`meta.n_ctx_train` is not read, as it is not what the server has loaded."""
    contexts = (_at(row, path, int) for path in (*_CONTEXT_FIELDS, "meta.n_ctx"))
    inputs = _at(row, "architecture.input_modalities", list)
    outputs = _at(row, "architecture.output_modalities", list)
    takes_tools = "tools" in _at(row, "supported_parameters", list)
    return Advertised(
        inputs=tuple(medium for medium in get_args(Input) if medium in inputs),
        outputs=tuple(medium for medium in get_args(Output) if medium in outputs),
        tools=takes_tools or _at(row, "capabilities.function_calling", bool),
        reranker=_at(row, "capabilities.reranker", bool),
        embeddings=_at(row, "capabilities.embeddings", bool),
        context=next((tokens for tokens in contexts if 0 < tokens < 2**31), 0),
    )
