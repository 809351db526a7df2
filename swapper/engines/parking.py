"""Servers that can give their GPU memory back and keep running, and the calls that make them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import anyio
import httpx

from swapper.config.sections import ParkRoutes
from swapper.config.types import Model
from swapper.engines.base import Server
from swapper.engines.capabilities import EngineError
from swapper.system.storage import hub_cache

QUEUE_INTERVAL = 0.25


@dataclass
class Parking:
    """Parking by the routes that the config names. Each call of the server raises EngineError."""

    model: Model
    variables: ClassVar[dict[str, str]] = {}  # that its server needs
    flags: ClassVar[tuple[str, ...]] = ()  # likewise
    frees_later: ClassVar[bool] = False  # than it answers

    @property
    def managed_paths(self) -> set[str]:
        """The routes that only swapper may call, as a client would undo its count of memory."""
        calls = self._routes.sleep, self._routes.wake
        return {call[1].partition("?")[0] for call in calls if call}

    @property
    def _routes(self) -> ParkRoutes:
        assert isinstance(self.model.park, ParkRoutes)
        return self.model.park

    def warnings(self) -> Iterator[str]:
        words = " ".join(self.model.cmd)
        missing = [flag for flag in self.flags if flag not in words.replace("_", "-")]
        if missing and str(self.model.park) in words.lower():
            yield f"it can't be parked without {' and '.join(missing)}. Add that to `cmd`"

    def ram_when_parked(self, on_gpus: int) -> int:
        """The bytes that parking will move to RAM, as far as that can be told. It blocks."""
        return min(_weights_size(self.model), on_gpus)

    async def why_not(self, server: Server) -> str:
        """Why parking the server would do harm, if so."""
        return ""

    async def finish_jobs(self, server: Server) -> None:
        """Wait for work that has outlived its request."""

    async def park(self, server: Server) -> None:
        await _call(server, *self._routes.sleep)

    async def wake(self, server: Server) -> None:
        if isinstance(routes := self.model.park, ParkRoutes) and routes.wake:
            await _call(server, *routes.wake)


class _KeepsWeightsInRam(Parking):
    def ram_when_parked(self, on_gpus: int) -> int:
        return super().ram_when_parked(on_gpus) or on_gpus


class Vllm(_KeepsWeightsInRam):
    variables: ClassVar[dict[str, str]] = {"VLLM_SERVER_DEV_MODE": "1"}
    flags = ("--enable-sleep-mode",)

    @property
    def managed_paths(self) -> set[str]:
        return {"/sleep", "/wake_up", "/collective_rpc"}

    async def park(self, server: Server) -> None:
        await _call(server, "POST", "/sleep?level=1")  # level 2 would drop the weights
        await self._expect(server, is_sleeping=True)

    async def wake(self, server: Server) -> None:
        await _call(server, "POST", "/wake_up")
        await self._expect(server, is_sleeping=False)

    @staticmethod
    async def _expect(server: Server, *, is_sleeping: bool) -> None:
        """Check that the server sleeps or is awake, which its /health doesn't tell."""
        if (await _call(server, "GET", "/is_sleeping")).get("is_sleeping") is not is_sleeping:
            raise EngineError(f"it says that it is still {'awake' if is_sleeping else 'asleep'}")


class Sglang(_KeepsWeightsInRam):
    flags = ("--enable-memory-saver", "--enable-weights-cpu-backup")

    @property
    def managed_paths(self) -> set[str]:
        return {"/release_memory_occupation", "/resume_memory_occupation"}

    async def why_not(self, server: Server) -> str:
        """SGLang frees nothing without one flag, and wakes to random weights without the other."""
        missing = [flag for flag in self.flags if flag not in " ".join(self.model.cmd)]
        if missing:  # a script or a file may give them
            with contextlib.suppress(EngineError):
                settings = await _call(server, "GET", "/server_info")
                missing = [f for f in missing if not settings.get(f[2:].replace("-", "_"))]
        return f"it runs without {' and '.join(missing)}" if missing else ""

    async def park(self, server: Server) -> None:
        await _call(server, "POST", "/release_memory_occupation", "{}")

    async def wake(self, server: Server) -> None:
        await _call(server, "POST", "/resume_memory_occupation", "{}")


class ComfyUi(Parking):
    """ComfyUI needs no waking, as its next job loads the models again."""

    frees_later = True

    @property
    def managed_paths(self) -> set[str]:
        return set()

    def ram_when_parked(self, on_gpus: int) -> int:
        return 0

    async def finish_jobs(self, server: Server) -> None:
        while True:
            queue = await _call(server, "GET", "/queue")
            if not (queue.get("queue_running") or queue.get("queue_pending")):
                return
            await anyio.sleep(QUEUE_INTERVAL)

    async def park(self, server: Server) -> None:
        await _call(server, "POST", "/free", '{"unload_models": true, "free_memory": true}')


_KINDS: dict[object, type[Parking]] = {"vllm": Vllm, "sglang": Sglang, "comfyui": ComfyUi}


def parking_for(model: Model) -> Parking | None:
    return _KINDS.get(model.park, Parking)(model) if model.park else None


async def _call(server: Server, method: str, path: str, body: str = "") -> dict[str, Any]:
    """Call the server. Returns its reply if that is a JSON object, and else an empty one."""
    headers = {**server.access.auth, **({"content-type": "application/json"} if body else {})}
    try:
        reply = await server.machine.fetch(
            httpx.Request(method, server.url + path, headers=headers, content=body)
        )
    except httpx.HTTPError:
        raise EngineError(f"it did not answer {path}") from None
    if not reply.is_success:
        raise EngineError(f"{path} gave {reply.status_code}", reply.status_code)
    with contextlib.suppress(ValueError):
        if isinstance(answer := reply.json(), dict):
            return answer
    return {}


def _weights_size(model: Model) -> int:
    """The bytes of weights in the folder or Hugging Face repository that a command names."""
    repositories = hub_cache({**os.environ, **dict(model.env)})
    for name in (
        word.rpartition("=")[2] for word in model.cmd[1:] if "/" in word or os.sep in word
    ):
        with contextlib.suppress(OSError):
            cached = repositories / f"models--{name.replace('/', '--')}" / "snapshots"
            for folder in (Path(name), *cached.glob("*")):
                if size := sum(file.stat().st_size for file in folder.glob("*.safetensors")):
                    return size
    return 0
