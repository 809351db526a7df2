"""Ways of serving two models one at a time, and how a reply from any of them is timed."""

import contextlib
import json
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.servers import (
    Bare,
    Server,
    Swapper,
    free_port,
    llama,
    stream_events,
    streamed_text,
)

Files = dict[str, Path]  # by model name
CONTEXT = 4096


@dataclass(frozen=True)
class Timed:
    first_token: float  # seconds
    text: str
    evaluated: int | None


def timed(server: Server, model: str, messages: Any, **fields: Any) -> Timed:
    body = json.dumps(server.body(model, messages, stream=True, **fields))
    headers, began = {"content-type": "application/json"}, time.perf_counter()
    with server.http.stream("POST", "/v1/chat/completions", content=body, headers=headers) as reply:
        lines = reply.raise_for_status().iter_lines()
        first = next(line for line in lines if line.startswith("data:"))
        first_token = time.perf_counter() - began
        events = stream_events([first, *lines])
    return Timed(first_token, streamed_text(events), events[-2].get("timings", {}).get("prompt_n"))


def entry(path: Path) -> dict[str, str]:
    return llama(path, f"-c {CONTEXT}")


@contextlib.contextmanager
def running_swapper(models: dict[str, Any], **config: Any) -> Iterator[Swapper]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Swapper(Path(folder), {"models": models, **config})) as server,
    ):
        yield server


def swapper(files: Files) -> contextlib.AbstractContextManager[Swapper]:
    return running_swapper({name: entry(path) for name, path in files.items()})


@contextlib.contextmanager
def peer(
    command: str, env: dict[str, str] | None = None, health: str = "/health"
) -> Iterator[Bare]:
    server = Bare(command, env, health)
    try:
        server.http.timeout = 600
        yield server.ready()
    finally:
        server.process.terminate()  # so that it stops its own children
        server.process.wait()


@contextlib.contextmanager
def router_mode(files: Files) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            Path(folder, f"{name}.gguf").symlink_to(path)
        flags = f"--models-dir {folder} --models-max 1 -c {CONTEXT} --offline"
        with peer(f"llama-server --port ${{PORT}} {flags}", {"LLAMA_CACHE": folder}) as server:
            yield server


@contextlib.contextmanager
def llama_swap(files: Files) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        models = {name: entry(path) for name, path in files.items()}
        json.dump({"startPort": free_port(), "models": models}, config)
        config.flush()
        with peer(f"llama-swap -config {config.name} -listen 127.0.0.1:${{PORT}}") as server:
            yield server


@contextlib.contextmanager
def ollama(files: Files) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as home:
        settings = f"HOME={home} OLLAMA_NO_CLOUD=1 OLLAMA_MAX_LOADED_MODELS=1"
        settings += f" OLLAMA_CONTEXT_LENGTH={CONTEXT}"
        with peer(
            f"env {settings} OLLAMA_HOST=127.0.0.1:${{PORT}} ollama serve", health="/"
        ) as server:
            for name, path in files.items():
                Path(home, "Modelfile").write_text(f"FROM {path}\n")
                create = f"env {settings} OLLAMA_HOST={server.url} ollama create {name}"
                subprocess.run(shlex.split(create), cwd=home, check=True, capture_output=True)
            yield server


def swappers() -> dict[str, Callable[[Files], contextlib.AbstractContextManager[Any]]]:
    others = {"Ollama": ("ollama", ollama), "llama-swap": ("llama-swap", llama_swap)}
    present = {name: start for name, (program, start) in others.items() if shutil.which(program)}
    return {"swapper": swapper, "router mode": router_mode, **present}


class ByHand:
    """Stop one server and start the next, with nothing in between."""

    def __init__(self, files: Files) -> None:
        self._files, self.server = files, None

    def load(self, name: str) -> float:
        """Returns the seconds of the load alone."""
        self.close()
        began = time.perf_counter()
        self.server = Bare(entry(self._files[name])["cmd"], listen_for="server is listening")
        return time.perf_counter() - began

    def close(self) -> None:
        if self.server:
            self.server.process.terminate()
            self.server.process.wait()
