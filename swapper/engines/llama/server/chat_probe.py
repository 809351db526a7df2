"""What a running llama-server makes of a chat request, as found by trying it."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from swapper.engines import message_order
from swapper.engines.answers import Answers
from swapper.engines.capabilities import CONTINUE_FINAL_MESSAGE, EngineError, Fields
from swapper.engines.message_order import Message, Order

_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_TOOL_LOOP: list[Message] = [
    {"role": "user", "content": "Message0"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Message2", "tool_call_id": _CALL["id"]},
    {"role": "user", "content": "Message3"},
]


class ChatProbe:
    """Trials of a chat template. Each waits for its first use, as a refusal logs an error."""

    def __init__(self, call: Callable[[str, Fields], Awaitable[Any]]) -> None:
        self._call = call
        self.answers = Answers()

    async def refused_orders(self) -> frozenset[Order]:
        with contextlib.suppress(EngineError):
            return await self.answers.to("refused orders", self._try_orders)
        return frozenset()

    async def takes_extra_params(self) -> bool:
        with contextlib.suppress(EngineError):
            return await self.answers.to("takes extra_params", self._try_extra_params)
        return False

    async def continues_replies(self) -> bool:
        with contextlib.suppress(EngineError):
            return await self.answers.to("continues replies", self._try_continuing)
        return False

    async def _try_orders(self) -> frozenset[Order]:
        examples = message_order.EXAMPLES.items()
        refused = {order for order, roles in examples if await self._loses(_chat(roles))}
        if await self._loses(_TOOL_LOOP) and not await self._loses(_TOOL_LOOP[:-1]):
            refused.add("user after tool")
        return frozenset(refused)

    async def _try_extra_params(self) -> bool:
        short, long = ({"messages": [{"role": "user", "content": "a " * n}]} for n in (1, 9))
        return await self._count(short) != await self._count(short | {"extra_params": long})

    async def _try_continuing(self) -> bool:
        messages = _chat(("user", "assistant"))
        prompt = await self._prompt({"messages": messages, **CONTINUE_FINAL_MESSAGE})
        return prompt.endswith(messages[-1]["content"])

    async def _loses(self, messages: list[Message]) -> bool:
        try:
            prompt = await self._prompt({"messages": messages})
        except EngineError as error:
            if not error.status:
                raise
            return error.status in (400, 500)
        return not all(message["content"] in prompt for message in messages)

    async def _count(self, request: Fields) -> object:
        answer = await self._call("/v1/messages/count_tokens", request)
        return isinstance(answer, dict) and answer.get("input_tokens")

    async def _prompt(self, request: Fields) -> str:
        answer = await self._call("/apply-template", request)
        return str(answer.get("prompt")) if isinstance(answer, dict) else ""


def _chat(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": f"Message{number}"} for number, role in enumerate(roles)]
