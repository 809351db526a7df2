"""llama-server's own routes: slots, snapshots and tokens."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
import httpx
import msgspec

from swapper.engines import message_order
from swapper.engines.capabilities import EngineError, Fields, Lora
from swapper.engines.launch import ReadyProcess
from swapper.engines.llama import old_builds
from swapper.engines.llama.server.chat_probe import ChatProbe

_UNREADABLE = ValueError, LookupError, TypeError


def lora_field(lora: Lora) -> list[dict[str, float]]:
    return [{"id": index, "scale": scale} for index, scale in enumerate(lora)]


@dataclass(frozen=True)
class LlamaClient:
    started: ReadyProcess
    auth: dict[str, str]

    @cached_property
    def chat(self) -> ChatProbe:
        return ChatProbe(self.call)

    async def call(self, path: str, body: Fields | None = None, shape: Any = Any) -> Any:
        request = httpx.Request(
            "GET" if body is None else "POST",
            self.started.url + path,
            headers={**self.auth, "content-type": "application/json"},
            content=None if body is None else msgspec.json.encode(body),
            extensions={"timeout": dict.fromkeys(("read", "write"), self.started.patience)},
        )
        try:
            response = await self.started.machine.fetch(request)
        except httpx.HTTPError as error:
            if isinstance(error, httpx.TimeoutException):
                self.started.fell_silent.set()
            raise EngineError(f"no answer to {path}: {error!r}") from None
        said = ""
        with contextlib.suppress(*_UNREADABLE):
            if response.status_code == 200:
                return msgspec.json.decode(response.content, type=shape)
            said = f": {msgspec.json.decode(response.content)['error']['message']}"
        raise EngineError(f"{path} gave {response.status_code}{said}", response.status_code)

    async def resumes_streams(self) -> bool:
        """Whether the server has the route for streams, and so misses only its parameter."""
        try:
            await self.call("/v1/stream")
        except EngineError as error:
            return error.status == 400
        return False

    async def whole_context(self) -> int | None:
        """The tokens of all slots together. 0 if the build lacks the route, None with no answer."""
        request = httpx.Request("GET", f"{self.started.url}/models/sse", headers=self.auth)
        with anyio.move_on_after(1), contextlib.suppress(httpx.HTTPError, *_UNREADABLE):
            async with contextlib.aclosing(await self.started.machine.send(request)) as response:
                if response.status_code == 404:
                    return 0
                async for line in response.aiter_lines():
                    if line.startswith("data:") and '"memory"' in line:
                        return int(msgspec.json.decode(line[5:])["data"]["memory"]["n_ctx"])
        return None

    async def _act(self, slot: int, action: str, filename: str = "") -> "_SlotAnswer":
        path = f"/slots/{slot}?action={action}"
        answer: _SlotAnswer = await self.call(path, {"filename": filename}, _SlotAnswer)
        return answer

    async def save(self, slot: int, filename: str) -> tuple[int, int]:
        answer = await self._act(slot, "save", filename)
        return answer.n_saved, answer.n_written

    async def restore(self, slot: int, filename: str) -> None:
        await self._act(slot, "restore", filename)

    async def erase(self, slot: int) -> int:
        return (await self._act(slot, "erase")).n_erased

    async def evaluate(self, slot: int, tokens: list[int], lora: Lora, **options: Any) -> Any:
        """Leave exactly these tokens in the slot."""
        body = {"prompt": tokens, "n_predict": 1, "id_slot": slot, "lora": lora_field(lora)}
        return await self.call("/completion", body | options)

    async def rewind(self, slot: int, tokens: list[int], lora: Lora) -> None:
        await self.evaluate(slot, old_builds.prompt_before_rewind(tokens), lora)
        await self.evaluate(slot, tokens, lora)

    async def extend(self, slot: int, tokens: Sequence[int], lora: Lora) -> None:
        await self.evaluate(slot, list(tokens), lora, response_fields=["stop"])

    async def reset(self, slot: int, lora: Lora) -> None:
        await self.evaluate(slot, [0], lora, cache_prompt=False)

    async def move_to_ram_cache(self, lora: Lora) -> None:
        await self.evaluate(-1, [0], lora)  # it does so for any prompt that names no slot

    async def default_lora(self) -> Lora:
        adapters: list[_Adapter] = await self.call("/lora-adapters", shape=list[_Adapter])
        return tuple(adapter.scale for adapter in adapters)

    async def look(self) -> tuple[set[int], dict[int, int]]:
        slots: list[_Slot] = await self.call("/slots", shape=list[_Slot])
        idle = {slot.id: slot.n_prompt_tokens for slot in slots if not slot.is_processing}
        return {slot.id for slot in slots} - idle.keys(), idle

    async def layout(self, request: Fields) -> str:
        request = {**request, "messages": await self._as_sent(request["messages"])}
        answer: _Layout = await self.call("/apply-template", request, _Layout)
        return answer.prompt

    async def tokens(self, request: Fields) -> list[int]:
        if "messages" in request:
            request = {"prompt": await self.layout(request)}
        return await self.tokenize(request.get("prompt"), with_marks=True)

    async def tokenize(self, content: Any, *, with_marks: bool) -> list[int]:
        """The marks are the tokens that the model wants at a text's start and end."""
        body = {"content": content, "add_special": with_marks}
        answer: _Tokens = await self.call("/tokenize", body, _Tokens)
        return answer.tokens

    async def _as_sent(self, messages: Any) -> Any:
        with contextlib.suppress(ValueError):
            decoded = msgspec.json.decode(msgspec.json.encode(messages), type=list[dict[str, Any]])
            if message_order.is_unusual([message.get("role") for message in decoded]):
                return message_order.joined(decoded, await self.chat.refused_orders(), "text")
        return messages

    async def lasting_tokens(self, request: Fields) -> tuple[list[int], int]:
        """A prompt's tokens, and how many last. A template may drop a past reply's `<think>`."""
        tokens = later = await self.tokens(request)
        if "messages" in request:
            turn = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
            messages = msgspec.json.decode(msgspec.json.encode(request["messages"]))
            later = await self.tokens({**request, "messages": messages + turn})
        pairs = enumerate(zip(tokens, later, strict=False))
        return tokens, next((at for at, (a, b) in pairs if a != b), len(tokens))


class _SlotAnswer(msgspec.Struct):
    n_saved: int = 0
    n_written: int = 0
    n_erased: int = 0


class _Adapter(msgspec.Struct):
    scale: float


class _Slot(msgspec.Struct):
    id: int
    is_processing: bool
    n_prompt_tokens: int = 0  # all that it holds, if the server tells that


class _Layout(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]
