"""The files of llama.cpp's own chat page, from its program, which is run with no model."""

import contextlib

import anyio
import httpx

from swapper.engines import chat_page_command
from swapper.errors import Refusal
from swapper.runtime.services import Services
from swapper.system.machine import Process

IDLE = 60  # seconds after which the program is stopped
PATIENCE = 20  # seconds for it to start, and to answer


class _Helper:
    """One process of that program."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.used_at = 0.0
        self.has_started = anyio.Event()  # or has failed to
        self.has_ended = anyio.Event()
        self.life = anyio.CancelScope()


class ChatPage:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._machine = services.machine
        self._helper: _Helper | None = None

    async def get(self, path: str, encodings: str) -> httpx.Response:
        """A helper that has died or hangs is replaced at once. Raises Refusal."""
        headers = {"accept-encoding": encodings}
        for _ in range(2):
            helper = self._running_helper()
            await helper.has_started.wait()
            with (
                anyio.move_on_after(PATIENCE),
                contextlib.suppress(httpx.HTTPError, httpx.InvalidURL),
            ):
                if not helper.life.cancel_called:
                    return await self._machine.fetch(
                        httpx.Request("GET", helper.url + path, headers=headers)
                    )
            helper.life.cancel()
            await helper.has_ended.wait()
        message = "llama-server did not give its chat page. `swapper doctor` checks it."
        raise Refusal("model_failed", message)

    def _running_helper(self) -> _Helper:
        if self._helper is None or self._helper.has_ended.is_set():
            config = self._services.config
            after_the_models = max(config.start_port, *config.ports, 0) + 1
            self._helper = _Helper(self._machine.choose_port(after_the_models, (), config.ports))
            self._services.jobs.start("serving the chat page", self._run, self._helper)
        self._helper.used_at = self._machine.clock.now()
        return self._helper

    async def _run(self, helper: _Helper) -> None:
        try:
            with contextlib.suppress(OSError):  # `get` says so
                child = await self._machine.spawn(chat_page_command(helper.port))
                try:
                    await self._keep_while_used(helper, child)
                finally:
                    await child.close()
        finally:
            helper.life.cancel()
            helper.has_started.set()
            helper.has_ended.set()

    async def _keep_while_used(self, helper: _Helper, child: Process) -> None:
        async def notice_exit() -> None:
            await child.wait()
            helper.life.cancel()

        with helper.life:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child.discard_output)
                tasks.start_soon(notice_exit)
                with anyio.move_on_after(PATIENCE):
                    while await self._machine.status_of(f"{helper.url}/health", timeout=1) != 200:
                        await anyio.sleep(0.02)
                helper.has_started.set()
                while (left := helper.used_at + IDLE - self._machine.clock.now()) > 0:
                    await anyio.sleep(left)
                helper.life.cancel()
