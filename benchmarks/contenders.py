"""Ways of serving two models one at a time."""

import contextlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from swapper import __version__
from tests.support.servers import Bare, Server, Swapper, free_port, llama, model_file
from tools import tiny_gguf

Files = dict[str, Path]  # by model name
Start = Callable[[Files], AbstractContextManager[Any]]
CONTEXT = 4096
LONGEST_REPLY = 600  # seconds


def _scratch_folder() -> AbstractContextManager[str]:
    return tempfile.TemporaryDirectory(prefix="swapper-bench-")


def twins() -> Files:
    """Two files of SmolLM2-135M. The second differs in a byte, or Ollama would load them as one."""
    first = model_file("smollm2-135m")
    second = first.with_name("smollm2-135m-twin.gguf")
    if not second.exists():
        part = second.with_suffix(".part")
        part.write_bytes(first.read_bytes().replace(b"Instruct", b"instruct", 1))
        part.replace(second)
    return {"architect": first, "editor": second}


def hybrids() -> Files:
    """Two of LFM2's architecture, with 66 million random weights each."""
    return _random_pair("hybrid", lambda path, seed: tiny_gguf.hybrid(path, seed, scale=4))


def wide_twins() -> Files:
    return _random_pair("wide", tiny_gguf.wide)


def _random_pair(kind: str, write: Callable[[Path, int], None]) -> Files:
    files = {name: model_file(f"random-{kind}-{name}") for name in ("architect", "editor")}
    for seed, path in enumerate(files.values()):
        if not path.exists():
            write(part := path.with_suffix(".part"), seed)
            part.replace(path)
    return files


def entries(files: Files, flags: str = "") -> dict[str, dict[str, str]]:
    return {name: llama(path, f"-c {CONTEXT} {flags}") for name, path in files.items()}


@contextlib.contextmanager
def running_swapper(models: dict[str, Any], **config: Any) -> Iterator[Swapper]:
    """Unless told to, it doesn't swap ahead: it would take others' turns for its user's reading."""
    config.setdefault("ahead", {"swap": False})
    with (
        _scratch_folder() as folder,
        contextlib.closing(Swapper(Path(folder), {"models": models, **config})) as server,
    ):
        server.http.timeout = LONGEST_REPLY
        yield server


def swapper(files: Files, **config: Any) -> AbstractContextManager[Swapper]:
    return running_swapper(entries(files), **config)


@contextlib.contextmanager
def running(
    command: str, env: dict[str, str] | None = None, health: str = "/health"
) -> Iterator[Bare]:
    server = Bare(command, env, health)
    try:
        server.http.timeout = LONGEST_REPLY
        yield server.ready()
    finally:
        server.stop()


@contextlib.contextmanager
def never_swapped(files: Files, flags: str = "") -> Iterator[dict[str, Bare]]:
    models = entries(files, flags)
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(running(entry["cmd"])) for name, entry in models.items()}


@contextlib.contextmanager
def router_mode(files: Files, size: str = f"-c {CONTEXT}") -> Iterator[Server]:
    with _scratch_folder() as folder:
        for name, path in files.items():
            Path(folder, f"{name}.gguf").symlink_to(path)
        flags = f"--models-dir {shlex.quote(folder)} --models-max 1 {size} --offline"
        with running(f"llama-server --port ${{PORT}} {flags}", {"LLAMA_CACHE": folder}) as server:
            yield server


@contextlib.contextmanager
def llama_swap(files: Files) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"startPort": free_port(), "models": entries(files)}, config)
        config.flush()
        command = f"llama-swap -config {shlex.quote(config.name)} -listen 127.0.0.1:${{PORT}}"
        with running(command) as server:
            yield server


@contextlib.contextmanager
def ollama(files: Files) -> Iterator[Server]:
    with _scratch_folder() as home:
        # OLLAMA_MODELS too, or `create` would replace the user's own models of these names.
        settings = [f"HOME={home}", f"OLLAMA_MODELS={home}/models", "OLLAMA_NO_CLOUD=1"]
        settings += ["OLLAMA_MAX_LOADED_MODELS=1", f"OLLAMA_CONTEXT_LENGTH={CONTEXT}"]
        serve = f"env {shlex.join(settings)} OLLAMA_HOST=127.0.0.1:${{PORT}} ollama serve"
        with running(serve, health="/") as server:
            for name, path in files.items():
                Path(home, "Modelfile").write_text(f'FROM "{path}"\n')
                create = ["env", *settings, f"OLLAMA_HOST={server.url}", "ollama", "create", name]
                subprocess.run(create, cwd=home, check=True, capture_output=True)
            yield server


OPTIONAL = {"Ollama": ("ollama", ollama), "llama-swap": ("llama-swap", llama_swap)}


def describe_setting(repeats: int) -> str:
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    said = subprocess.run(["llama-server", "--version"], capture_output=True, text=True).stderr
    build = "".join(re.findall(r"^version:( .*)", said, re.MULTILINE))
    absent = [program for program, _ in OPTIONAL.values() if not shutil.which(program)]
    left_out = f" Not on PATH, so left out: {', '.join(absent)}." if absent else ""
    return f"{machine}; swapper {__version__}, llama-server{build}; --repeats {repeats}.{left_out}"


def swappers() -> dict[str, Start]:
    present = {name: start for name, (program, start) in OPTIONAL.items() if shutil.which(program)}
    return {"swapper": swapper, "router mode": router_mode, **present}


@contextlib.contextmanager
def all_swappers(files: Files, *, others: bool = True) -> Iterator[dict[str, Any]]:
    """All at once, so that they can take turns request by request."""
    with contextlib.ExitStack() as stack:
        starts = {name: s for name, s in swappers().items() if others or name not in OPTIONAL}
        yield {name: stack.enter_context(start(files)) for name, start in starts.items()}


class ByHand:
    """Stop one server and start the next, with nothing in between, not even a warm-up."""

    def __init__(self, files: Files) -> None:
        self._entries = entries(files)
        self.server: Bare | None = None

    def swap_to(self, name: str) -> tuple[float, float]:
        """The seconds of the stop, and of the load."""
        began = time.perf_counter()
        self.close()
        stopped = time.perf_counter()
        self.server = Bare(self._entries[name]["cmd"] + " --no-warmup", listen_for="listening on")
        # Its main loop answers this. A SIGTERM before that has begun is lost for good.
        self.server.http.get("/slots").raise_for_status()
        return stopped - began, time.perf_counter() - stopped

    def close(self) -> None:
        if self.server:
            self.server.stop()
