"""Stand-ins for Hugging Face and GitHub, on the loopback of a booted system."""

import ctypes
import io
import shutil
import socket
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.hub import Hub
from tests.support.newcomer import gguf

# Those that the manual names, each with a tiny model in place of its own.
GEMMA = "ggml-org/gemma-3-1b-it-GGUF"
QWEN = "ggml-org/Qwen3-0.6B-GGUF"


def llama_cpp():
    """The folder of the build under test, with its libraries."""
    folder = Path(shutil.which("llama-server")).resolve().parent
    assert list(folder.glob("libllama.so*")), "these tests need the build of llama.cpp 1.0.0"
    return folder


def packed_llama_cpp():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as archive:
        archive.add(llama_cpp(), "llama-b100")
    return data.getvalue()


class _HubOfTwo(Hub):
    other = None  # a hub that answers for its own repository

    def finish_request(self, request, client_address):
        first_line = request.recv(1024, socket.MSG_PEEK).partition(b"\r")[0].decode()
        hub = self.other if self.other.repository in first_line else self
        self.RequestHandlerClass(request, client_address, hub)


class Internet:
    def __init__(self, init, engine):
        """`init` is a process of the system. Only one thread joins its network."""
        with ThreadPoolExecutor(1) as thread:
            self._hub = thread.submit(self._listen, init).result()
        self._hub.assets = {
            f"llama-b100-bin-ubuntu-{cpu}.tar.gz": engine for cpu in ("x64", "arm64")
        }
        url = self._hub.url
        self.variables = f"HF_ENDPOINT={url.rstrip('/')}\nSWAPPER_RELEASES_URL={url}releases\n"

    @staticmethod
    def _listen(init):
        with Path(f"/proc/{init}/ns/net").open() as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        hub = _HubOfTwo({"gemma-3-1b-it-Q8_0.gguf": gguf("tiny-a")})
        hub.repository = GEMMA
        hub.other = Hub({"Qwen3-0.6B-Q8_0.gguf": gguf("tiny-b")})
        hub.other.repository = QWEN
        return hub

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for hub in (self._hub, self._hub.other):
            hub.shutdown()
            hub.server_close()
