"""What a repository's files are, by their first bytes and before any is fetched. It blocks."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import socksio

from swapper.engines.llama.gguf import parse_opening, shards
from swapper.models.kinds import Kind, likely_kind
from swapper.system.download import new_client

OPENING_SIZE = 32 * 1024
AT_ONCE = 8


def kinds_at(urls: Mapping[str, str], headers: Mapping[str, str]) -> dict[str, Kind]:
    """By the files' names, as `urls` is. One that doesn't tell is left out."""
    asked = {**headers, "range": f"bytes=0-{OPENING_SIZE - 1}", "accept-encoding": "identity"}
    with new_client() as client, ThreadPoolExecutor(AT_ONCE) as pool:
        starts = list(pool.map(partial(_start_of, client, asked), urls.values()))
    kinds = {}
    for name, start in zip(urls, starts, strict=True):
        opening = parse_opening(start)
        if opening and (kind := likely_kind(opening, is_split=len(shards(Path(name))) > 1)):
            kinds[name] = kind
    return kinds


def _start_of(client: httpx.Client, headers: Mapping[str, str], url: str) -> bytes:
    """A mirror may send the whole file. A refusal is explained when the file is fetched."""
    with (
        contextlib.suppress(httpx.HTTPError, socksio.SOCKSError),
        client.stream("GET", url, headers=headers) as reply,
    ):
        return next(reply.iter_bytes(OPENING_SIZE), b"")
    return b""
