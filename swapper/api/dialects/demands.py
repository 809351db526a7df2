"""What a request holds that not every chat model can take. Pure."""

from collections.abc import Iterator
from typing import Any

from swapper.api.dialects.body import Body
from swapper.engines.capabilities import Ability

_BY_TYPE: dict[str, Ability] = {
    "image_url": "image",
    "input_image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "input_video": "video",
    "video_url": "video",
    "function_call": "tools",
    "function_call_output": "tools",
}


def demands_of(body: Body) -> frozenset[Ability]:
    """Of a chat, a Responses or a completion request."""
    found = {*_demands_in(body.get("messages")), *_demands_in(body.get("input"))}
    if body.get("tools") or body.get("functions"):
        found.add("tools")
    prompt = body.get("prompt")
    prompts = prompt if isinstance(prompt, list) else [prompt]
    if any(isinstance(one, dict) and one.get("multimodal_data") for one in prompts):
        found.add("image")
    return frozenset(found)


def _demands_in(items: Any) -> Iterator[Ability]:
    """Of messages, or of the parts of one."""
    for item in items if isinstance(items, list) else ():
        if not isinstance(item, dict):
            continue
        if item.get("role") == "tool" or item.get("tool_calls"):
            yield "tools"
        if ability := _BY_TYPE.get(str(item.get("type"))):
            yield ability
        yield from _demands_in(item.get("content") or item.get("output"))
