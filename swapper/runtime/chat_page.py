"""The files of llama.cpp's own chat page, from its program, which is run with no model."""

import secrets
import time

import anyio
import httpx

from swapper.engines import chat_page_command
from swapper.errors import Refusal
from swapper.runtime.services import Services
from swapper.system.ports import choose_port
from swapper.system.process import Child, Command
from swapper.system.transport import fetch, health

IDLE, PATIENCE = 60, 20  # seconds


class ChatPage:
    def __init__(self, services: Services) -> None:
        self._services, self._starting = services, anyio.Lock()
        self._url, self._used_at = "", 0.0

    async def get(self, path: str, encodings: str) -> httpx.Response:
        """Raises Refusal."""
        self._used_at = time.monotonic()
        async with self._starting:
            if not self._url:
                started = anyio.Event()
                self._services.jobs.start("serving the chat page", self._run, started)
                await started.wait()
        try:
            request = httpx.Request("GET", self._url + path, headers={"accept-encoding": encodings})
            return await fetch(request)
        except (httpx.HTTPError, httpx.InvalidURL):
            message = "llama-server did not give its chat page. `swapper doctor` checks it."
            raise Refusal("model_failed", message) from None

    async def _run(self, started: anyio.Event) -> None:
        config, child = self._services.config, None
        port = choose_port(max(config.start_port, *config.ports, 0) + 1, (), config.ports)
        command = Command(chat_page_command(port, secrets.token_hex(16)), {})
        try:
            child = await Child.spawn(command, self._services.watchdog)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child.read_output, lambda lines: None)
                with anyio.move_on_after(PATIENCE):
                    while child.exit_code is None and not self._url:
                        if await health(f"http://127.0.0.1:{port}/health", timeout=1) == 200:
                            self._url = f"http://127.0.0.1:{port}"
                        await anyio.sleep(0.02)
                started.set()
                while self._url and (left := self._used_at + IDLE - time.monotonic()) > 0:
                    await anyio.sleep(left)
                tasks.cancel_scope.cancel()
        except OSError:
            pass  # `get` says so
        finally:
            self._url = ""
            started.set()
            if child:
                await child.close()
