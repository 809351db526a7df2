"""Timing a reply from any contender, and being fair about whose turn it is."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tests.support.servers import Server, stream_events, streamed_text

# llama.cpp's threads spin for 0.2 s after their work, which would slow whoever comes next.
SETTLING = 0.3


class Unfinished(Exception):
    """A stream ended without its last event."""


@dataclass(frozen=True)
class Timed:
    first_token: float  # seconds
    text: str
    evaluated: int | None  # Ollama doesn't say
    reused: int | None
    server_timing: dict[str, float]  # seconds, from swapper

    @property
    def tokens(self) -> dict[str, int | None]:
        """The server's work on the prompt."""
        return {"reused": self.reused, "evaluated": self.evaluated}


def timed(server: Server, model: str, messages: Any, **fields: Any) -> Timed:
    body = json.dumps(server.body(model, messages, stream=True, **fields))
    headers, began = {"content-type": "application/json"}, time.perf_counter()
    with server.http.stream("POST", "/v1/chat/completions", content=body, headers=headers) as reply:
        lines = reply.raise_for_status().iter_lines()
        first = next((line for line in lines if line.startswith("data:")), "")
        first_token = time.perf_counter() - began
        events = stream_events([first, *lines])
    if events[-1:] != ["[DONE]"]:
        raise Unfinished(events[-1:])
    parts = (part.split(";dur=") for part in reply.headers.get_list("server-timing", True))
    timings = events[-2].get("timings", {})
    return Timed(
        first_token=first_token,
        text=streamed_text(events),
        evaluated=timings.get("prompt_n"),
        reused=timings.get("cache_n"),
        server_timing={name: float(milliseconds) / 1000 for name, milliseconds in parts},
    )


def in_turn(names: Sequence[str], number: int) -> Iterator[str]:
    """Round `number`: each round starts one further on, and each turn on a quiet machine."""
    for position in range(len(names)):
        time.sleep(SETTLING)
        yield names[(number + position) % len(names)]


@contextlib.contextmanager
def sampling(read: Callable[[], int], interval: float) -> Iterator[list[int]]:
    """The list grows in the background until the block ends."""
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(interval):
            samples.append(read())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def model_pids(server: Server) -> set[int]:
    """Every contender starts a process for each load, so these count loads on equal terms."""
    return {process.pid for process in server.model_processes()}
